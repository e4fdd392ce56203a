"""NaN in the data is a missing value where the model deals with it, and is otherwise refused."""

import numpy as np
import pytest
from graphs import graph, mlp, normal
from served import BUNDLE

from trtforge import Predictor, TrtforgeError
from trtforge.cli.predict_arrays import read_samples
from trtforge.core.records.dataset import DatasetInfo
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.core.samples import SampleSet

FILLS = {
    "IsNaN": "gap = IsNaN(x)  filled = Where(gap, zero, x)",
    "Equal": "far = Sub(x, half)  known = Equal(far, far)  filled = Where(known, far, zero)",
}
GAPS = np.where(normal(24, 16, seed=1) > 1, np.nan, normal(24, 16))


def filling(fill):
    text = f"(float[batch, 16] x) => (float[batch, 16] y) {{ {fill}  y = MatMul(filled, w) }}"
    return graph(text, zero=np.float32(0), half=np.float32(0.5), w=normal(16, 16))


def table(project, spellings):
    rows = [
        [f"{v:.3f}" if v == v else spellings[n % len(spellings)] for v in row]
        for n, row in enumerate(GAPS)
    ]
    lines = [[f"f{n}" for n in range(16)], *rows]
    (project.folder / "data/rows.csv").write_text("\n".join(map(",".join, lines)))
    return project.model(data="data/rows.csv")


@pytest.mark.parametrize("fill", FILLS)
def test_a_model_that_fills_its_gaps_passes(project, fill):
    project.configure(precisions=["fp16", "int8"]).give(filling(FILLS[fill]), x=GAPS.astype("d"))
    assert [row["status"] for row in project.run().values()] == ["passed"] * 2
    assert any("missing values" in note for note in project.results()["models"]["net"]["notes"])


def test_a_table_may_leave_cells_empty_only_for_such_a_model(project):
    table(project.give(filling(FILLS["IsNaN"])), ["", "NaN", "NA", "null", "#N/A"]).until("dataset")
    folder = project.folder / "models/dataset/net"
    read = [each.arrays["x"] for each in SampleSet(folder / "evaluation")]
    assert np.isnan(read).sum() == np.isnan(GAPS).sum()
    ports, file = DatasetInfo.load(folder).inputs, str(project.folder / "data/rows.csv")
    preprocessing = Preprocessing.load(folder / "preprocessing")
    served = [[*item.value.values()] for item in read_samples(file, preprocessing, ports)]
    assert (np.isnan(served) == np.isnan(GAPS)).all()
    ports["x"].takes_missing = False
    with pytest.raises(TrtforgeError, match="which is no number"):
        list(read_samples(file, preprocessing, ports))
    with pytest.raises(TrtforgeError, match="which is no number"):
        project.give(mlp()).until("dataset")


def test_an_input_takes_a_missing_or_infinite_value_only_if_its_data_had_one(project):
    text = f"""(float[batch, 16] x, float[batch, 16] z) => (float[batch, 16] y) {{
        {FILLS["IsNaN"]}  low = Tanh(z)  both = Add(filled, low)  y = MatMul(both, w) }}"""
    model, z = graph(text, zero=np.float32(0), w=normal(16, 16)), normal(24, 16)
    z[1:, 3] = -np.inf
    project.configure(package={"allow_emulated": True}).give(model, x=GAPS, z=z).until("package")
    row = [None, *z[0, 1:].tolist()]
    pairs = [(row, z[1]), ([0, *row[1:]], z[1]), (z[0], row), (z[0], np.float32(row)), (z[1], z[0])]
    items = [{"x": x, "z": other} for x, other in pairs]
    with Predictor.load(project.folder / BUNDLE, device="cpu") as predictor:
        gap, filled, none, nan, infinite = predictor(items, errors="return")
    assert gap == filled
    assert all('"z" has a missing value' in str(error) for error in (none, nan))
    assert '"x" has an infinite value' in str(infinite)


def test_a_gap_that_reaches_an_output_is_refused_by_its_place(project):
    x = normal(24, 16)
    x[5, 3] = np.nan
    with pytest.raises(TrtforgeError, match=r'row 5 of .* holds NaN.* at \[0, 3\].* NaN in "y"'):
        project.give(mlp(), x=x).until("dataset")


def test_a_gap_cannot_hide_behind_an_index(project):
    text = "(float[batch, 16] x) => (int64[batch, 1] y) { s = MatMul(x, w)  y = ArgMax<axis=1>(s) }"
    with pytest.raises(TrtforgeError, match='works out "y" from NaN'):
        project.give(graph(text, w=normal(16, 4)), x=GAPS).until("reference")
