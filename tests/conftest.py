import contextlib
import functools
import gc
import itertools
import os
import shutil
import sys
from pathlib import Path

import pytest
import tqdm
from cuda_on_host import device  # noqa: F401
from graphs import mlp, normal
from projects import BUILT, Project, new_dvc_project

from trtforge.runtime.gpu.lock import Use, gpu_lock

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # As the command does, before any fork.
# Each worker has a core, and threads that spin while they wait would take the others'.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# With a second thread in this process, TensorRT would start in a fresh Python for each build.
tqdm.tqdm.monitor_interval = 0
# The frameworks keep millions of objects alive, which Python would search for garbage too often.
gc.set_threshold(100_000)
NUMBERS = itertools.count()


@functools.cache
def no_gpu_reason():
    from trtforge.compiler.build.machine import find_machine

    return find_machine().no_gpu_reason


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A test that fills the GPU's memory waits for those in other workers, and they for it."""
    if no_gpu_reason():
        return (yield)
    with gpu_lock("tests", Use.TIME if item.get_closest_marker("alone") else Use.RUN):
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test that is given a project runs its stages."""
    for item in items:
        if {"project", "built", "example", "failing", "reported"} & {*item.fixturenames}:
            item.add_marker("slow")


def pytest_collection_finish():
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # Or some libraries report leaks as Python ends.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and no_gpu_reason():
        pytest.skip(f"needs a GPU: {no_gpu_reason()}")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Keep trtforge's cache and fleet key apart from the user's, but share what is downloaded."""
    home = os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))  # noqa: PTH111
    os.environ.setdefault("HF_HOME", f"{home}/huggingface")
    os.environ.setdefault("UV_CACHE_DIR", f"{home}/uv")
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["TRTFORGE_FLEET_KEY"] = str(tmp_path_factory.mktemp("config") / "fleet.pem")


@pytest.fixture(autouse=True, scope="session")
def warm_tensorrt():
    """Each build is forked from here. CUDA cannot cross a fork, so this needs there be no GPU."""
    if not Path("/dev/nvidiactl").exists():
        from trtforge.runtime.tensorrt import library

        tensorrt = library.load("tensorrt-rtx")
        tensorrt.api.Builder(tensorrt.logger)
        import polygraphy.config

        polygraphy.config.USE_TENSORRT_RTX = True
        import polygraphy.backend.trt


@pytest.fixture
def tmp_path(tmp_path):
    """pytest gives a removed folder's name to a later test, and Python caches imports by path."""
    (folder := tmp_path / str(next(NUMBERS))).mkdir()
    return folder


@pytest.fixture(autouse=True)
def own_modules(tmp_path_factory, tmp_path):
    """Stages run in this process, which must forget a project's modules before the next test.

    It asks for `tmp_path` so that it ends while the modules' files are still there.
    """
    yield
    base = str(tmp_path_factory.getbasetemp())
    for folder in [folder for folder in sys.path if folder.startswith(base)]:
        sys.path.remove(folder)
        for file in Path(folder).glob("*.py"):
            sys.modules.pop(file.stem, None)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "my project")


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """A DVC project that has run, for tests to copy. `fresh`, beside it, is that before the run."""
    project = new_dvc_project(tmp_path_factory.mktemp("built") / "my project", **BUILT)
    project.give(mlp(), x=normal(20, 16))
    shutil.copytree(project.folder, project.folder.with_name("fresh"))
    project.fast()
    return project


@pytest.fixture
def browser():
    """Opens a page offline in Chromium. An error, a dialog or a request there fails the test."""
    from playwright.sync_api import sync_playwright

    @contextlib.contextmanager
    def opened(file, width=1280, **options):
        problems = []
        assert shutil.which("chromium"), "The page is tested in Chromium. Put it on PATH."
        with sync_playwright() as playwright:
            chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            size = {"width": width, "height": 800}
            tab = chromium.new_context(offline=True, viewport=size, **options).new_page()
            tab.on("console", lambda said: said.type == "error" and problems.append(said.text))
            tab.on("request", lambda sent: sent.url.startswith("http") and problems.append(sent))
            for event in ("pageerror", "dialog"):
                tab.on(event, lambda what: problems.append(what))
            tab.goto(file.as_uri())
            yield tab
        assert problems == []

    return opened
