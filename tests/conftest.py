import functools
import os

import pytest
from projects import Project

from trtforge.engine.lock import gpu_lock

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # As the command does, before any fork.


@functools.cache
def no_gpu_reason():
    from trtforge.engine.machine import find_machine

    return find_machine().no_gpu_reason


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A test that fills the GPU's memory waits for those in other workers, and they for it."""
    if no_gpu_reason():
        return (yield)
    with gpu_lock("tests", exclusive=item.get_closest_marker("alone") is not None):
        return (yield)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and no_gpu_reason():
        pytest.skip(f"needs a GPU: {no_gpu_reason()}")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Keep trtforge's cache apart from the user's, but share downloaded models."""
    home = os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))  # noqa: PTH111
    os.environ.setdefault("HF_HOME", f"{home}/huggingface")
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "my project")
