"""No engine keeps the group norm kernel that races. With a GPU, the rows are of real engines."""

import re

import numpy as np
import pytest
from graphs import graph, ints, normal

from trtforge.compiler.build import program
from trtforge.compiler.build.racing_norms import NormKernel, without_kernels
from trtforge.compiler.graph.normalize import tidied
from trtforge.compiler.graph.session import Session

FORMS = {
    "onnx": "image = GroupNormalization<num_groups=8>(wide, gain, shift)",
    "pytorch": """rows = Reshape(wide, groups)
        normed = InstanceNormalization(rows, ones, zeros)
        size = Shape(wide) back = Reshape(normed, size)
        scaled = Mul(back, gains) image = Add(scaled, shifts)""",
}


def between_convolutions(form, sides, opset=21):
    shape = ", ".join(map(str, ["batch", 8, *sides]))
    text = f"""(float[{shape}] x) => (float[{shape}] y) {{
        wide = Conv(x, first, bias) {FORMS[form]} bent = Relu(image) y = Conv(bent, last) }}"""
    point = [1] * len(sides)
    weights = {"first": normal(32, 8, *point), "last": normal(8, 32, *point), "bias": normal(32)}
    weights |= {"gain": 1 + normal(32, scale=0.1), "shift": normal(32, seed=1, scale=0.1)}
    weights |= {f"{name}s": weights[name].reshape(-1, *point) for name in ("gain", "shift")}
    weights |= {"groups": ints(0, 8, -1), "ones": np.ones(8, "f"), "zeros": np.zeros(8, "f")}
    return tidied(graph(text, opset, **weights))


def unlike_samples(count, *shape):
    """Each has a mean and a variance of its own, so that one with another's is far off."""
    levels = np.linspace(0.5, 3, count, dtype="f").reshape(-1, *[1] * len(shape))
    return (normal(count, *shape) + 1) * levels


def kernel_batches(project, row):
    """The batch of each call of the kernel in the source that a row's engine holds."""
    engine = (project.folder / row["engine"]).read_bytes()
    return set(re.findall(rb"tile_norm_non_contiguous<[^\n(]*\((?:__v\d+,){3}(\w+),", engine))


def last_row(project, model, sides, precision="fp16", batches=(4,), **settings):
    project.configure(precisions=[precision], batch_sizes=list(batches), **settings)
    row = project.give(model, x=unlike_samples(12, 8, *sides)).run()[precision, batches[-1]]
    assert (row["status"], row["workaround"]) == ("passed", None), row["reason"]
    return row, any("their kernel races" in note for note in row["notes"])


@pytest.mark.parametrize(
    ("form", "sides", "precision", "opset"),
    [
        ("onnx", (48, 64), "fp16", 21),
        ("onnx", (4, 16, 24), "fp32", 21),
        ("pytorch", (48, 64), "fp16", 19),
        ("pytorch", (48, 64), "bf16", 23),
    ],
)
def test_a_fixed_batch_of_large_images_becomes_one_image(project, form, sides, precision, opset):
    model = between_convolutions(form, sides, opset)
    row, is_noted = last_row(project, model, sides, precision)
    assert (kernel_batches(project, row), is_noted) == ({b"1"}, True)


@pytest.mark.parametrize("form", FORMS)
def test_a_batch_that_varies_does_without_the_kernel(project, form):
    model = between_convolutions(form, (48, 64))
    row, is_noted = last_row(project, model, (48, 64), batches=[1, 4], build={"profile": "dynamic"})
    assert (kernel_batches(project, row), is_noted) == (set(), True)


@pytest.mark.parametrize(
    ("sides", "batch", "calls"), [((48, 64), 1, {b"1"}), ((16, 16), 4, {b"4"}), ((4096,), 4, set())]
)
def test_one_image_and_small_images_and_sounds_are_left_alone(project, sides, batch, calls):
    model = between_convolutions("pytorch", sides)
    row, is_noted = last_row(project, model, sides, batches=[batch])
    assert (kernel_batches(project, row), is_noted) == (calls, False)


def test_an_engine_that_keeps_the_kernel_is_not_shipped(project, monkeypatch):
    monkeypatch.setattr(program, "without_kernels", lambda model, *_: (model, []))
    model = between_convolutions("onnx", (48, 64))
    row = project.give(model, x=unlike_samples(12, 8, 48, 64)).run()["fp16", 4]
    assert (row["status"], row["engine"]) == ("unsupported", None)
    assert "Build for a batch of 1" in row["reason"]


@pytest.mark.parametrize(("form", "opset"), [("onnx", 21), ("pytorch", 21), ("pytorch", 19)])
@pytest.mark.parametrize("sides", [(5, 7), (2, 3, 5)])
@pytest.mark.parametrize(
    ("batch", "sides_vary", "operator"),
    [(3, False, "GroupNormalization"), (None, False, "Reciprocal"), (3, True, "Div")],
)
def test_each_spelling_gives_the_same(form, opset, sides, batch, sides_vary, operator):
    model = between_convolutions(form, sides, opset)
    dims = {"x": [batch, 8, *([None] * len(sides) if sides_vary else sides)]}
    # The second kernel is for images that have as many values, and other channels.
    kernels = [NormKernel((32, *sides), 8, 4), NormKernel((16, 2 * sides[0], *sides[1:]), 8, 4)]
    new, names = without_kernels(model, kernels, dims)
    operators = [node.op_type for node in new.graph.node]
    assert (len(names), operator in operators) == (1, True)
    assert "InstanceNormalization" not in operators
    feed = {"x": unlike_samples(3, 8, *sides)}
    np.testing.assert_allclose(Session(new)(feed)["y"], Session(model)(feed)["y"], atol=1e-4)


def test_a_batch_whose_gains_a_block_cannot_hold_does_not_become_one_image():
    model, kernels = between_convolutions("onnx", (5, 7)), [NormKernel((32, 5, 7), 8, 2)]
    for batch, norms in [(256, 1), (257, 0)]:
        new, _ = without_kernels(model, kernels, {"x": [batch, 8, 5, 7]})
        assert [node.op_type for node in new.graph.node].count("GroupNormalization") == norms


def test_a_norm_of_other_sizes_is_left_alone():
    model = between_convolutions("pytorch", (5, 7))
    kernels = [NormKernel((32, 5, 8), 8, 2), NormKernel((32, 5, 7), 4, 2)]
    assert without_kernels(model, kernels, {"x": [3, 8, 5, 7]}) == (model, [])


@pytest.mark.parametrize(
    ("channels", "side", "item_bytes"),
    [(128, 48, 2), (384, 32, 2), (640, 32, 2), (640, 32, 4), (1920, 32, 2), (64, 128, 2)],
)
def test_images_that_an_h100_shares_among_blocks_count_as_shared(channels, side, item_bytes):
    assert NormKernel((channels, side, side), 32, item_bytes).shares_an_image
