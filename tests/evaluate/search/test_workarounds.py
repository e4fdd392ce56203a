"""The search for a way around a fault, with faults that are planted in the emulation."""

import itertools

import numpy as np
import pytest
from graphs import graph, ints, normal

from trtforge.compiler.build.engine import build_safely
from trtforge.compiler.build.machine import find_machine
from trtforge.compiler.graph import edit, files
from trtforge.compiler.graph.normalize import tidied
from trtforge.compiler.graph.spellings import SPELLINGS
from trtforge.compiler.graph.unfused import unfused_tensors
from trtforge.compiler.graph.walk import producers
from trtforge.compiler.precision.emulate import emulator
from trtforge.compiler.precision.sixteen_bit import to_half
from trtforge.core.records.hardware import BuildSettings
from trtforge.core.tensors import relative_error
from trtforge.evaluate.search.bisect import Cutter
from trtforge.evaluate.search.forms import forms_of
from trtforge.evaluate.search.workaround import WorkaroundSearch

FEED = {"x": normal(4, 3, 16)}


def blocks(count):
    """In fp16. Each block is a matmul, a Tanh, a Softmax and a residual sum."""
    lines = [
        f"m{n} = MatMul(h{n}, w{n}) t{n} = Tanh(m{n}) "
        f"s{n} = Softmax(t{n}) h{n + 1} = Add(s{n}, h{n})"
        for n in range(count)
    ]
    text = f"""(float[batch, 3, 16] x) => (float[batch, 3, 16] y) {{
        h0 = Abs(x) {" ".join(lines)} y = Neg(h{count}) }}"""
    weights = {f"w{n}": normal(16, 16, seed=n, scale=0.3) for n in range(count)}
    return tidied(to_half(graph(text, **weights), "fp16", set()))


def fused(first, second, only=None):
    """A fault wherever one operator reads another's 16-bit result directly."""

    def is_wrong(model):
        made_by, types = producers(model.graph), edit.element_types(model)
        outputs = {output.name for output in model.graph.output}
        return any(
            node.op_type == second and made_by[name].op_type == first and types[name] != 1
            for node in model.graph.node
            if only in (None, node.name)
            for name in node.input[:1]
            if name in made_by and name not in outputs
        )

    return is_wrong


def alone(name):
    """A fault in one layer, whatever is around it, unless it computes in fp32."""

    def is_wrong(model):
        types = edit.element_types(model)
        return any(n.name == name and types[n.input[0]] != 1 for n in model.graph.node)

    return is_wrong


def search_with(is_wrong, **options):
    def measure(pieces):
        factors = (2 if is_wrong(piece.model) else 1 for piece in pieces)
        return [
            piece.error({n: a * factor for n, a in emulator(piece.model)(piece.feed).items()})
            for piece, factor in zip(pieces, factors, strict=True)
        ]

    def validate(model):
        return None if is_wrong(model) else "passed"

    return WorkaroundSearch(lambda model: [Cutter(model, FEED)], measure, validate, 0.01, **options)


@pytest.mark.parametrize("width", [1, 16])
@pytest.mark.parametrize("block", [0, 7, 11])
def test_bisection_finds_a_fault_that_needs_two_layers_together(block, width):
    measure = search_with(fused("MatMul", "Tanh", f"t{block}_node")).measure
    piece = Cutter(blocks(12), FEED).smallest_wrong_piece(measure, 0.01, width)
    assert piece.layers == [f"m{block}_node", f"t{block}_node"]


def test_bisection_of_400_layers_takes_four_waves():
    waves, measure = [], search_with(fused("MatMul", "Tanh", "t77_node")).measure
    piece = Cutter(blocks(100), FEED).smallest_wrong_piece(measure, 0.01, 16, waves.append)
    assert (piece.layers, len(waves)) == (["m77_node", "t77_node"], 4)


def test_a_fault_of_fusion_is_cured_by_not_fusing():
    model = blocks(3)
    found = search_with(fused("Abs", "MatMul"), width=1).run(model)
    assert (found.passed, found.forms[0].kind) == ("passed", "respelled")
    found = search_with(fused("Add", "Neg"), width=8).run(model)
    assert (found.passed, unfused_tensors(found.model)) == ("passed", {"unfused/h3"})
    assert found.note == (
        'TensorRT miscomputes the layers "h3_node" to "y_node". In this engine nothing is fused '
        'after "h3_node".'
    )
    assert np.array_equal(emulator(found.model)(FEED)["y"], emulator(model)(FEED)["y"])


@pytest.mark.parametrize(("layer", "kind"), [("s1_node", "respelled"), ("t1_node", "wider")])
def test_a_layer_that_is_wrong_alone_is_respelled_or_else_widened(layer, kind):
    found = search_with(alone(layer), width=8).run(blocks(3))
    assert (found.passed, [(f.kind, f.layers) for f in found.forms]) == (
        "passed",
        [(kind, (layer,))],
    )


def test_a_fault_that_every_block_has_is_cured_in_every_block_at_once():
    found = search_with(fused("MatMul", "Tanh"), width=16).run(blocks(9))
    assert found.passed == "passed"
    assert sorted(len(form.layers) for form in found.forms) == [1, 8]  # The first follows an Abs.


def test_a_search_that_fails_says_why():
    def always(model):
        return "t1_node" in {node.name for node in model.graph.node}

    note = search_with(always, width=8).run(blocks(2)).note
    assert note.endswith("No workaround was found: no equivalent form of those layers is right.")
    assert '"t1_node"' in note
    assert "no piece of the graph is wrong" in search_with(lambda _: False).run(blocks(2)).note
    assert "workaround_seconds ran out" in search_with(always, deadline=0).run(blocks(2)).note


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_every_form_keeps_the_outputs_and_builds(precision, tmp_path):
    text = """(float[batch, 4, 8, 8] x) => (float[batch, 64, 8] y) {
        patches = Conv<strides=[2, 2]>(x, w, b)
        scaled = Mul(patches, gain)
        flat = Reshape(scaled, shape)
        normed = LayerNormalization(flat, scale, shift)
        product = MatMul(normed, v)
        soft = Softmax(product)
        y = Tile(soft, twice)
    }"""
    weights = {"w": normal(32, 4, 2, 2, scale=0.3), "b": normal(32), "gain": normal(1, 32, 1, 1)}
    weights |= {"scale": normal(16), "shift": normal(16, seed=1), "v": normal(16, 8, scale=0.2)}
    source = graph(text, shape=ints(0, 32, 16), twice=ints(1, 2, 1), **weights)
    model, feed = tidied(to_half(source, precision, set())), {"x": normal(2, 4, 8, 8)}
    forms = list(forms_of(Cutter(model, feed).layers))
    expected, limit = emulator(model)(feed)["y"], {"fp16": 2e-3, "bf16": 2e-2}[precision]
    for form in forms:
        assert relative_error(emulator(form.apply(model))(feed)["y"], expected) < limit, form
    assert {form.spelling for form in forms} >= {*itertools.chain(*SPELLINGS.values())}
    settings, shapes = BuildSettings(target=find_machine().target()), {"x": ((2, 4, 8, 8),) * 3}
    for kind in ("unfused", "respelled", "wider"):
        changed = model
        for form in {form.layers: form for form in forms if form.kind == kind}.values():
            changed = form.apply(changed) or changed
        built = build_safely(files.save(changed, tmp_path), shapes, settings, True, tmp_path / "e")
        assert {*built.outputs} == {"y", *unfused_tensors(changed)}
