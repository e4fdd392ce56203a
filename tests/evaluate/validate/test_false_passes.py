"""Models that 16 bits really break, and budgets with nothing to measure. None may pass."""

import numpy as np
import pytest
from graphs import graph, mlp, normal
from projects import NO_REPAIR

from trtforge.cli.diagnose import diagnose

METRIC = "def count(samples):\n    return len(list(samples))\n"


def fp16(project):
    return project.configure(lower=NO_REPAIR).run()["fp16", 4]


@pytest.mark.parametrize("output", ["bool", "float", "int32"])
@pytest.mark.parametrize(("bias", "status"), [(4096, "failed"), (1, "passed")])
def test_a_small_object_may_not_vanish_from_a_mask(project, bias, status, output):
    text = f"""(float[batch, 1, 64, 64] x) => ({output}[batch, 1, 64, 64] mask) {{
        raised = Conv(x, w, b)
        level = Sub(raised, b)
        found = Greater(level, half)
        mask = Cast<to={ {"bool": 9, "float": 1, "int32": 6}[output] }>(found)
    }}"""
    model = graph(text, w=np.ones((1, 1, 1, 1), "f"), b=np.float32([bias]), half=np.float32(0.5))
    images = np.zeros((16, 1, 64, 64), "f")
    for number, image in enumerate(images):
        image[0, number : number + 4, 20:24] = 1
    row = fp16(project.give(model, x=images))
    assert row["status"] == status, row["reason"]


@pytest.mark.parametrize("task", ["classification", "other"])
@pytest.mark.parametrize(("offset", "status"), [(2000, "failed"), (0, "passed")])
def test_an_offset_hides_no_error_and_makes_no_tie(project, offset, status, task):
    text = "(float[batch, 16] x) => (float[batch, 10] y) { y = Gemm(x, w, b) }"
    model = graph(text, w=normal(16, 10, scale=0.25), b=np.full(10, offset, "f"))
    row = fp16(project.give(model, x=normal(64, 16)).model(task=task))
    assert row["status"] == status, row["reason"]
    if task == "classification":
        assert (row["accuracy"]["agreement_with_ties"] < 0.9) == bool(offset)


@pytest.mark.parametrize("key", ["max_top1_drop", "min_agreement", "max_metric_drop"])
def test_a_budget_with_no_figure_does_not_hold(project, key):
    row = fp16(project.give(mlp(), x=normal(20, 16)).model(accuracy={key: 0.5}))
    assert row["status"] == "failed"
    assert f"accuracy.{key} was not measured" in row["reason"]


def test_a_metric_is_not_skipped_where_outputs_cannot_be_split(project):
    text = """(float[batch, 16] x) => (float[batch, 16] y, int64[2, count] found) {
        y = MatMul(x, w)
        high = Greater(y, half)
        found = NonZero(high)
    }"""
    (project.folder / "counting.py").write_text(METRIC)
    project.give(graph(text, half=np.float32(0.5), w=normal(16, 16)), x=normal(20, 16)).model(
        metric="counting:count"
    )
    rows = project.configure(batch_sizes=[1, 4]).run()
    assert (rows["fp16", 1]["status"], rows["fp16", 1]["accuracy"]["metric"]) == ("passed", 20)
    assert "counting:count could not be measured" in rows["fp16", 4]["reason"]


def test_a_sample_is_named_by_its_row_everywhere(project, capsys, monkeypatch):
    x = normal(100, 16)
    x[7] = 1e6
    project.configure(dataset={"calibration_samples": 2}).give(mlp(), x=x)
    row = fp16(project)
    assert "row 7 of data/samples.npz" in row["reason"]
    assert row["accuracy"]["outputs"]["y"]["worst_sample"] == 7
    monkeypatch.chdir(project.folder)
    diagnose("net", "fp16", None)
    assert "row 7 of data/samples.npz" in capsys.readouterr().out
