"""The rewrite and the expansion in docs/extending.md, added as that page says."""

import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from graphs import graph, normal
from projects import ROOT, command, new_dvc_project

import trtforge
from trtforge.compiler.graph import files

ADDITION = re.compile(
    r"It goes (?:in|at the end of)\s+`(?P<file>[\w/]+\.py)`\.\s+```python\n(?P<code>.+?)```",
    re.DOTALL,
)


@pytest.fixture
def checkout(tmp_path):
    """A copy of the source, with what the page adds and no other edit."""
    shutil.copytree(Path(trtforge.__file__).parent, tmp_path / "src/trtforge")
    (tmp_path / "tests/compiler").mkdir(parents=True)
    additions = list(ADDITION.finditer((ROOT / "docs/extending.md").read_text()))
    assert len(additions) == 4
    for each in additions:
        with (tmp_path / each["file"]).open("a") as file:
            file.write(each["code"])
    return tmp_path


def test_the_pages_own_tests_pass(checkout):
    path = f"{checkout / 'src'}:{ROOT / 'tests'}"
    done = command(sys.executable, "-m", "pytest", "tests", cwd=checkout, PYTHONPATH=path)
    assert done.returncode == 0, done.stdout
    assert "3 passed" in done.stdout


def test_a_recipe_can_name_the_new_rewrite_and_editing_it_reruns_the_search(checkout):
    project = new_dvc_project(checkout / "project", precisions=["auto"])
    text = "(float[n, 16] x) => (float[n, 16] y) { h = MatMul(x, w) y = Div(h, d) }"
    project.give(graph(text, w=normal(16, 16), d=np.full(16, 3, "f")), x=normal(20, 16))
    project.model(recipes={4: {"rewrites": ["reciprocal"]}})
    site, search = {"PYTHONPATH": str(checkout / "src")}, "search@net-auto-4"
    project.repro(search, **site)
    (file,) = (project.folder / "models/search").rglob("model.onnx")
    operators = {node.op_type for node in files.load(file).graph.node}
    assert operators - {"Cast"} == {"MatMul", "Mul"}

    with (checkout / "src/trtforge/compiler/rewrites/reciprocal.py").open("a") as module:
        module.write("# Edited.\n")
    assert project.repro(search, **site) == {"probe", search}
