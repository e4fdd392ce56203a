"""Long sums in fp16: the error that emulation gives them, and matmuls that add up in fp32."""

import numpy as np
import pytest
from graphs import graph, normal

from trtforge.compiler.graph.normalize import tidied
from trtforge.compiler.graph.session import Session
from trtforge.compiler.precision.emulate import emulator
from trtforge.compiler.precision.fp32_sums import with_fp32_sums
from trtforge.compiler.precision.half_sums import long_sums
from trtforge.compiler.precision.sixteen_bit import to_half
from trtforge.core.tensors import relative_error

# Each has the shapes of a sample and of a weight, and its number of terms.
LAYERS = {
    "MatMul(x, w)": ((64, 3072), (3072, 128), 3072),
    "Gemm<transB=1>(x, w, b)": ((2048,), (128, 2048), 2048),
    "Conv<pads=[1, 1, 1, 1]>(x, w, b)": ((128, 16, 16), (128, 128, 3, 3), 1152),
    "Conv<group=2>(x, w)": ((128, 16, 16), (128, 64, 3, 3), 576),
}
MATMULS = list(LAYERS)[:2]


# A matmul with few results errs less on an engine than in emulation, so these are larger.
FILLING_THE_GPU = {
    **{name: sizes for name, sizes in LAYERS.items() if name not in MATMULS},
    "MatMul(x, w)": ((1024, 1536), (1536, 768), 1536),
    "ConvTranspose<strides=[2, 2]>(x, w)": ((256, 8, 8), (256, 64, 4, 4), 1024),
}


def layer(operator, layers=LAYERS, samples=32):
    sample, weight, terms = layers[operator]
    rest = ", ".join("?" * len(sample))
    text = (
        f"(float[batch, {str(list(sample))[1:]} x) => (float[batch, {rest}] y) {{ y = {operator} }}"
    )
    weights = {"w": normal(*weight, scale=terms**-0.5), "b": normal(128, scale=0.1)}
    return tidied(graph(text, **weights)), {"x": normal(samples, *sample, seed=1)}


def lowered(model, half="fp16"):
    return tidied(to_half(model, half, set()))


def error(model, lower, feed):
    return relative_error(emulator(lower)(feed)["y"], Session(model)(feed)["y"])


@pytest.mark.parametrize("operator", LAYERS)
def test_the_terms_are_counted_at_fp16_alone(operator):
    model = layer(operator)[0]
    assert long_sums(lowered(model)) == {"y_node": LAYERS[operator][2]}
    assert long_sums(model) == long_sums(lowered(model, "bf16")) == {}


def test_the_emulated_error_is_that_of_rounding_a_running_total():
    model, feed = layer("MatMul(x, w)")
    x = feed["x"].astype("f2").astype("f")
    weight = normal(3072, 128, scale=3072**-0.5).astype("f2").astype("f")
    total = np.float16(0)
    for at in range(0, 3072, 16):
        total = (total + x[..., at : at + 16] @ weight[at : at + 16]).astype("f2")
    expected = relative_error(total.astype("f"), Session(model)(feed)["y"])
    assert expected > 1.5e-3
    assert error(model, lowered(model), feed) == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("operator", MATMULS)
def test_a_matmul_that_adds_up_in_fp32_has_only_the_error_of_its_roundings(operator):
    model, feed = layer(operator)
    wide = with_fp32_sums(lowered(model))
    assert error(model, wide, feed) < 5e-4 < 1.5e-3 < error(model, lowered(model), feed)
    assert list(wide.graph.initializer) == list(lowered(model).graph.initializer)


@pytest.mark.parametrize("operator", MATMULS)
def test_repair_needs_no_layer_where_sums_in_fp32_will_do(project, operator):
    model, arrays = layer(operator)
    project.configure(validate={"tolerances": {"fp16": {"relative_error": 6e-4}}})
    row = project.give(model, **arrays).until("package").rows()["fp16", 4]
    assert (row["status"], row["repaired"], row["fp32_sums"]) == ("passed", [], True), row["reason"]
    assert row["headline"] == "fp16 (repaired with sums in fp32)"
    assert row["multiply_add_share"] == {"fp16": 1}
    assert any("keeping in fp32 the sums of its matmuls." in note for note in row["notes"])
    assert row["accuracy"]["relative_error"] < 5e-4
    engine = (project.folder / row["engine"]).read_bytes()
    assert b" accumulation_type=2 " in engine
    assert len(engine) < 4 * np.prod(LAYERS[operator][1]), "It holds its weights in fp32."


@pytest.mark.gpu
@pytest.mark.parametrize("operator", FILLING_THE_GPU)
def test_emulation_has_about_the_error_of_an_engine(project, operator):
    model, arrays = layer(operator, FILLING_THE_GPU, samples=12)
    row = project.give(model, **arrays).run()["fp16", 4]
    ratio = row["accuracy"]["relative_error"] / error(model, lowered(model), arrays)
    assert row["validated_on"] == "engine" and 1 / 1.5 < ratio < 1.5
