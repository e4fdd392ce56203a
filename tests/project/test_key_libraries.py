"""Every library that decides a stage's result is in its key."""

import ast
import contextlib
import functools
import re
import sys
from importlib import metadata

import pytest
from graphs import mlp, normal
from projects import Project

from trtforge import tasks
from trtforge.compiler.build.machine import find_machine
from trtforge.project.declared import PIPELINE
from trtforge.project.keys import LIBRARY, all_keys, code_files
from trtforge.project.libraries import BYSTANDERS, DELEGATES, DISTRIBUTIONS
from trtforge.project.params.load import load_params

SOURCES = {
    "onnx": "data/net.onnx",
    "hf": "hf:data/hub",
    "keras": "data/net.keras",
    "module": "own:make",
    "pt2": "data/net.pt2",
}


def normalized(name):
    return re.sub(r"[-_.]+", "-", name).lower()


@functools.cache
def providers():
    found = metadata.packages_distributions()
    return {module: set(map(normalized, names)) for module, names in found.items()}


@functools.cache
def imports(file):
    """Found apart from trtforge's own reader of imports."""
    names = set()
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names.add(node.module)
    return {name.split(".")[0] for name in names} - {*sys.stdlib_module_names, "trtforge"}


def left_out(key, files):
    """The modules that these files import, and for which the key has no version."""
    held = set(map(normalized, key["versions"]))
    modules = {module for file in files for module in imports(file)} - BYSTANDERS.keys()
    return {module for module in modules if not providers()[module] & held}


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """Of a project with a model for each kind of source, and one for each task."""
    project = Project(tmp_path_factory.mktemp("keys"), precisions=["int8", "auto"])
    project.give(mlp(), x=normal(8, 16))
    (project.folder / "data/hub").mkdir()
    for name in ("own.py", "data/net.keras", "data/net.pt2", "data/hub/config.json"):
        (project.folder / name).touch()
    plain = project.params["models"]["net"]
    models = {kind: plain | {"source": source} for kind, source in SOURCES.items()}
    models |= {task: plain | {"task": task} for task in tasks.TASKS}
    project.configure(models=models)
    with contextlib.chdir(project.folder):
        found = all_keys(PIPELINE, load_params(project.folder / "params.yaml"), find_machine())
    return {path.split("/")[-1].removesuffix(".json"): key for path, key in found.items()}


@pytest.mark.parametrize("name", [name for name in PIPELINE if name != "export"])
def test_a_key_has_the_version_of_each_library_that_its_stage_imports(keys, name):
    own = [key for file, key in keys.items() if file.split("-")[0] == name]
    assert own
    for key in (key for key in own if "idle" not in key):
        assert left_out(key, code_files(PIPELINE[name])) == set()


@pytest.mark.parametrize("task", tasks.TASKS)
def test_the_libraries_of_a_task_are_in_the_keys_of_the_stages_that_run_it(keys, task):
    for stage, at in (("dataset", ""), ("validate", "-int8"), ("search", "-auto-4")):
        files = code_files(PIPELINE[stage], [tasks.TASKS.module(task)])
        assert left_out(keys[f"{stage}-{task}{at}"], files) == set()
        assert left_out(keys[f"{stage}-hf{at}"], files) == set()


def test_sacrebleu_is_in_the_key_only_where_a_model_may_generate(keys):
    assert keys["validate-hf-int8"]["versions"]["sacrebleu"] == metadata.version("sacrebleu")
    assert "sacrebleu" not in keys["validate-onnx-int8"]["versions"]


@pytest.mark.parametrize("kind", SOURCES)
def test_an_export_has_the_libraries_of_its_own_framework(keys, kind):
    own = [LIBRARY / f"ingest/sources/from_{kind}.py"]
    key = keys[f"export-{kind}"]
    assert (
        left_out(
            key, [*own, LIBRARY / "project/steps/export.py", LIBRARY / "compiler/graph/files.py"]
        )
        == set()
    )
    assert ("keras" in key["versions"], "torch" in key["versions"]) == (
        kind == "keras",
        kind != "onnx",
    )


def test_the_tables_name_real_libraries_and_modules():
    for module, names in DISTRIBUTIONS.items():
        assert set(map(normalized, names)) <= providers()[module]
    assert all(metadata.version(name) for names in DELEGATES.values() for name in names)
