"""A tie inside a graph is excused wherever it reaches an output, and excuses nothing else."""

import numpy as np
import onnx
import pytest
from graphs import graph, ints, normal
from projects import NO_REPAIR, Project

from trtforge.compiler.build.engine import build_safely
from trtforge.compiler.graph import files
from trtforge.compiler.graph.choices import find_choices
from trtforge.compiler.graph.editor import edited
from trtforge.compiler.precision.emulate import emulator
from trtforge.core.config.budgets import limits_for
from trtforge.core.config.limits import Tolerance
from trtforge.evaluate.validate.witnesses import emulated_witness, exposing
from trtforge.project.steps.validate import ValidateSettings, open_validator
from trtforge.runtime.manifest import Manifest

F = np.float32
TOP = (
    "best, at = TopK(s, k)  column = Unsqueeze(at, last)  rows = GatherND<batch_dims=1>(x, column)"
)
# Each turns the cells x [batch, 64, 4] and their scores s [batch, 64] into y.
GRAPHS = {
    "boxes": f"{TOP}  score = Unsqueeze(best, last)  y = Concat<axis=2>(rows, score)",
    "second_stage": f"{TOP}  flat = Flatten(rows)  y = MatMul(flat, mix)",
    "coordinates": """at = ArgMax<axis=1>(s)  row = Div(at, eight)  column = Mod(at, eight)
        both = Concat<axis=1>(row, column)  place = Cast<to=1>(both)  y = Mul(place, stride)""",
    "codebook": "at = ArgMin<axis=1, keepdims=0>(s)  y = Gather(codes, at)",
    "threshold": "high = Greater(s, half)  each = Unsqueeze(high, last)  y = Where(each, x, zero)",
    "peaks": """line = Unsqueeze(s, one)  top = MaxPool<kernel_shape=[3], pads=[1, 1]>(line)
        peak = Equal(line, top)  mask = Cast<to=1>(peak)  y = Mul(line, mask)""",
    "rating": "scaled = Mul(s, stride)  y = Round(scaled)",
    "hash": "centred = Sub(s, half)  y = Sign(centred)",
}
WEIGHTS = {
    "w": normal(4, scale=0.5), "k": ints(30), "last": ints(-1), "one": ints(1), "eight": ints(8),
    "stride": F(5), "half": F(0.5), "zero": F(0), "codes": normal(64, 8), "mix": normal(120, 8),
}  # fmt: skip


def cells():
    """Every other cell scores almost as the one before it does, and a few score almost a half."""
    x, w = normal(32, 64, 4), WEIGHTS["w"]
    logits = x @ w
    logits[:, 1::2] = logits[:, ::2] + normal(32, 32, scale=2e-4)
    logits[::2, 1::2] -= normal(16, 32, scale=0.5)
    logits[np.arange(32), np.arange(0, 64, 2)] = normal(32, scale=2e-4)
    return x + (logits - x @ w)[..., None] * w / (w @ w)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("ties"), lower=NO_REPAIR).give(x=cells())
    for name, tail in GRAPHS.items():
        body = f"logits = MatMul(x, w)  s = Sigmoid(logits)  {tail}"
        used = {
            key: value for key, value in WEIGHTS.items() if f" {key})" in body or f"({key}," in body
        }
        model = graph(f"(float[batch, 64, 4] x) => (float[] y) {{ {body} }}", **used)
        onnx.save(onnx.shape_inference.infer_shapes(model), project.folder / f"data/{name}.onnx")
    models = {name: {"source": f"data/{name}.onnx", "data": "data/samples.npz"} for name in GRAPHS}
    return project.configure(models=models).until("validate")


def lowered(built, name):
    return files.load(built.folder / f"models/lowered/{name}/fp16/model.onnx")


def problems(built, name, model, witnessed=None, spoil=lambda y: y):
    """Of an engine that computes `model`, and whose witness computes `witnessed`."""
    folders = (
        built.folder / "models" / stage / name for stage in ("dataset", "prepared", "reference")
    )
    settings = ValidateSettings(tolerance=Tolerance(default=limits_for("fp16")))
    run, witness = emulator(model), emulated_witness(lambda: witnessed or model, True)
    validator = open_validator(settings, 4, *folders)
    return " ".join(validator.measure(lambda feed: {"y": spoil(run(feed)["y"])}, witness).problems)


def with_scores(model, change):
    """Only the node that chooses, or what alone feeds it, reads the changed scores."""

    def plant(op):
        scores = op.by_name["s"]
        reader = next(node for node in op.readers(scores) if node.op_type != "Shape")
        op.set_input(reader, 0, change(op, scores))

    return edited(model, plant)


@pytest.mark.parametrize("name", GRAPHS)
def test_a_model_passes_only_because_its_changed_choices_are_ties(built, name):
    found = built.read(f"results/validation/{name}/fp16/4/validation.json")
    assert (found["status"], found["reason"]) == ("passed", None)
    choices = found["accuracy"]["choices"]
    assert choices["changed"] == choices["ties"] > 0
    assert found["accuracy"]["relative_error"] < 0.002


@pytest.mark.parametrize("name", GRAPHS)
def test_a_choice_that_is_no_tie_fails(built, name):
    noise = normal(64, scale=0.04).astype("f2")
    wrong = with_scores(lowered(built, name), lambda op, scores: op.Add(scores, noise))
    assert "The choice of" in problems(built, name, wrong)
    # A sound witness cannot vouch for it.
    assert 'Output "y"' in problems(built, name, wrong, witnessed=lowered(built, name))


@pytest.mark.parametrize("name", GRAPHS)
def test_a_wrong_value_beside_the_ties_fails(built, name):
    assert "relative error" in problems(built, name, lowered(built, name), spoil=lambda y: 1.03 * y)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda y: y[:, [0, 0, *range(2, 30)]],
        lambda y: y[:, [29, *range(1, 29), 0]],
        lambda y: np.concatenate([np.roll(y[..., :4], 1, 1), y[..., 4:]], 2),
    ],
    ids=["one box twice", "the best and the worst swapped", "boxes beside the wrong scores"],
)
def test_boxes_that_are_not_the_chosen_ones_fail(built, spoil):
    assert 'Output "y"' in problems(built, "boxes", lowered(built, "boxes"), spoil=spoil)


def test_a_peak_that_is_lost_is_no_tie_with_itself(built):
    def drop_the_last_peaks(op):
        (node,) = op.nodes("Equal")
        op.set_input(node, 1, op.Add(node.inputs[1], (np.arange(64) == 63).astype("f2")))

    assert "The choice of" in problems(
        built, "peaks", edited(lowered(built, "peaks"), drop_the_last_peaks)
    )


@pytest.mark.parametrize("name", ["boxes", "threshold", "rating"])
def test_the_copy_that_shows_an_engines_choices_builds(built, name, tmp_path):
    prepared = files.load(built.folder / f"models/prepared/{name}/model.onnx")
    results = [choice.result for choice in find_choices(prepared)]
    manifest = Manifest.load(built.folder / f"models/engines/{name}/fp16/4")
    file = files.save(exposing(lowered(built, name), results), tmp_path)
    copy = build_safely(file, manifest.shapes, manifest.settings, True, tmp_path / "engine")
    assert (list(manifest.outputs), {*copy.outputs}) == (["y"], {"y", *results})


def test_a_class_that_changes_with_a_tied_route_is_a_tie_and_counts_against_agreement(project):
    text = """(float[batch, 64, 4] x) => (float[batch, 8] y) {
        logits = MatMul(x, w)  at = ArgMax<axis=1, keepdims=0>(logits)  y = Gather(codes, at) }"""
    model = graph(text, w=WEIGHTS["w"], codes=WEIGHTS["codes"])
    project.configure(lower=NO_REPAIR).model(task="classification").give(model, x=cells())
    row = project.run()["fp16", 4]
    assert (row["status"], row["accuracy"]["agreement_with_ties"]) == ("passed", 1)
    assert row["accuracy"]["agreement"] < 0.95
