"""What follows from the declared stages."""

import ast
import importlib
import inspect
import re

import pytest
from projects import ROOT

from trtforge.project.declared import PIPELINE
from trtforge.project.generated import generated_files, is_unedited
from trtforge.project.keys import LIBRARY, code_files
from trtforge.project.params.schema import Params
from trtforge.project.run.jobs import plan

RELEASES = [ROOT / "tests/data/schema1", ROOT / "tests/data/schema3"]


def test_the_committed_files_are_the_generated_ones():
    committed = [ROOT / "dvc.yaml", *ROOT.glob("stages/*.py")]
    texts = {file.relative_to(ROOT): file.read_text() for file in committed}
    assert texts == generated_files(), "run `make generate`"


def test_an_edit_is_told_from_what_any_release_wrote():
    old = [f.read_text() for at in RELEASES for f in (at / "dvc.yaml", *at.glob("stages/*.py"))]
    for text in (*old, *generated_files().values()):
        assert is_unedited(text)
        assert not is_unedited(f"# mine\n{text}")
        assert not is_unedited(f"{text}# mine\n")


@pytest.mark.parametrize("name", PIPELINE)
def test_a_stage_takes_what_it_is_declared_to_read(name):
    stage = PIPELINE[name]
    asked = inspect.signature(importlib.import_module(stage.module).run).parameters
    assert {*stage.reads, "out"} <= set(asked)


@pytest.mark.parametrize("name", PIPELINE)
def test_a_key_holds_no_other_stage_and_not_the_schema_of_the_parameters(name):
    files = {str(file.relative_to(LIBRARY)) for file in code_files(PIPELINE[name])}
    assert {file for file in files if file.startswith("project/steps/")} == {
        "project/steps/__init__.py",
        f"project/steps/{PIPELINE[name].step}.py",
    }
    assert not [f for f in files if f.startswith(("project/params", "project/run", "cli/"))]


@pytest.mark.parametrize(
    ("module", "stages"),
    [
        ("evaluate/search/auto.py", {"search"}),
        ("compiler/rewrites/attention.py", {"search"}),
        ("compiler/precision/sixteen_bit.py", {"lower", "search"}),
        ("evaluate/validate/floats.py", {"validate", "search"}),
        ("evaluate/benchmark/gpu.py", {"benchmark", "search"}),
        ("tasks/readers/tables.py", {"dataset"}),
        ("ingest/sources/export.py", {"export", "parity", "library"}),
        ("report/charts.py", {"report"}),
    ],
)
def test_a_module_is_in_the_keys_of_just_the_stages_that_run_it(module, stages):
    assert {s.step for s in PIPELINE.values() if LIBRARY / module in code_files(s)} == stages


def test_only_the_adapter_names_the_files_of_dvc():
    """The import contract holds its Python API."""
    naming = {
        file.parent.name
        for file in (LIBRARY / "project").rglob("*.py")
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.Constant) and re.match(r"\.dvc\b|dvc\.lock", str(node.value))
    }
    assert naming == {"dvc_adapter"}


def test_jobs_wait_for_what_they_read():
    models = {name: {"source": "a.onnx", "data": "a.npz"} for name in ("a", "b")}
    params = Params.model_validate(
        {"models": models, "precisions": ["fp16"], "batch_sizes": [1, 8]}
    )
    waits = {job.name: {each.name for each in job.waits_for} for job in plan(PIPELINE, params)}
    assert waits["export@a"] == set()
    assert waits["lower@b-fp16"] == {"prepare@b", "dataset@b", "support@fp16"}
    assert waits["benchmark@a-fp16-8"] == {"dataset@a", "build@a-fp16-8", "validate@a-fp16-8"}
    results = {"validate", "benchmark", "baseline", "parity", "library"}
    assert {name.split("@")[0] for name in waits["report"]} == results
    assert (len(waits["report"]), waits["package"]) == (16, {"report", "gate"})
