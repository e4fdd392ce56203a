"""Rewrite any valid graph into the plain form that lowering and TensorRT expect."""

import itertools
from functools import partial
from typing import Any, cast

import numpy as np
import onnx
import onnx_ir
from onnx import ModelProto, NodeProto, TensorProto
from onnx_ir.passes import common as passes

from trtforge.compiler.graph import conversions, edit, files
from trtforge.compiler.graph.branches import take_fixed_branches
from trtforge.compiler.graph.editor import edit_in_place, edited
from trtforge.compiler.graph.expansions.apply import expanded
from trtforge.compiler.graph.expansions.quantized import goes_back_to_floats
from trtforge.compiler.graph.expansions.registry import EXACT, TO_FLOATS
from trtforge.compiler.graph.loops import loops_to_unroll, stack_lists, unroll_loops, unroll_scans
from trtforge.compiler.graph.suppression import limit_suppression
from trtforge.compiler.graph.walk import nodes, opset
from trtforge.compiler.graph.while_loops import count_steps, drop_constant_states
from trtforge.compiler.graph.widen import HALVES, float_types, widened
from trtforge.core.errors import TrtforgeError, explained, listed

MIN_OPSET = 19  # The first with fp8, and with 16-bit quantisation scales.
RANDOM = {
    "Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform",
    "RandomUniformLike",
}  # fmt: skip


def normalized(model: ModelProto) -> tuple[ModelProto, list[str]]:
    """Return a copy that computes in fp32 at a recent opset with every node named, and notes."""
    plain, notes = at_a_recent_opset(model)
    if found := float_types(plain):
        wide = widened(plain)
        edit_in_place(wide, conversions.skip_idle_casts, conversions.restore_halves(plain))
        plain = tidied(wide)
        if TensorProto.DOUBLE in found:
            notes.append("TensorRT has no float64, so those tensors, inputs included, are float32.")
        if found.intersection(HALVES):
            notes.append("The source holds 16-bit values: fp32 widens them and adds no accuracy.")
    notes += edit_in_place(plain, conversions.cast_pixels_first)
    if goes_back_to_floats(model):
        plain = expanded(plain, TO_FLOATS, tidied)[0]
        notes.append(
            "The source is quantised in a form that TensorRT does not take, so it went back to "
            "floats. That float graph is the reference."
        )
    plain, done = expanded(plain, EXACT, tidied)
    plain = with_plain_control_flow(plain)
    if done:
        notes.append(f"Written out in operators that TensorRT has: {listed(sorted(done), 30)}.")
    last = limit_suppression, conversions.spell_out_defaults, conversions.give_subgraphs_weights
    edit_in_place(plain, *last)
    return plain, notes


def at_a_recent_opset(model: ModelProto) -> tuple[ModelProto, list[str]]:
    """Return a tidy copy, converted if it is older than `MIN_OPSET`, and a note if so."""
    for value in (*model.graph.input, *model.graph.output):
        if any(t.HasField("map_type") for t in (value.type, value.type.sequence_type.elem_type)):
            raise TrtforgeError(
                f'"{value.name}" holds maps, and TensorRT has only tensors.',
                'Export it as a tensor. With skl2onnx, pass `options={"zipmap": False}`.',
            )
    with explained("the graph is not valid ONNX.", "Export the model again."):
        plain = tidied(model)
    if not opset(plain):  # Every node is of another domain, as in a scikit-learn export.
        plain.opset_import.add(domain="", version=MIN_OPSET)
    conversions.rehouse_operators(plain)
    if (old := opset(plain)) >= MIN_OPSET:
        return plain, []
    note = f"Converted from opset {old} to {MIN_OPSET}."
    return tidied(edit.with_opset(plain, MIN_OPSET)), [note]


def with_plain_control_flow(model: ModelProto) -> ModelProto:
    """Return a graph with no If that always takes one branch, and with loops that TensorRT takes.

    It goes by the sizes that the inputs declare, so it does more once the data has fixed those.
    """
    source = model
    while any(node.op_type in ("If", "Loop", "Scan") for node in nodes(model.graph)):
        # One change shows the shapes behind it, which may decide the next.
        unroll = partial(unroll_loops, names=loops_to_unroll(model))
        steps = take_fixed_branches, drop_constant_states, count_steps, stack_lists, unroll
        if (new := edited(model, *steps, unroll_scans, infer=True)) is model:
            break
        model = tidied(new)
    if model is not source:
        model = expanded(model, EXACT, tidied)[0]
        edit_in_place(model, conversions.spell_out_defaults, conversions.give_subgraphs_weights)
    return model


def tidied(model: ModelProto) -> ModelProto:
    """Return a sorted, inlined and uniquely named copy.

    Its constants are weights, and it holds nothing that is unused.
    """
    bare, large = files.skeleton(model)
    files.mark_as_external(bare, large)
    edit.forget_shapes(bare)
    tree = onnx_ir.from_proto(bare)
    for step in (
        passes.TopologicalSortPass(),
        passes.InlinePass(),
        passes.RemoveInitializersFromInputsPass(),
        passes.RemoveUnusedNodesPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.RemoveUnusedOpsetsPass(),
        passes.ClearMetadataAndDocStringPass(),
    ):
        step(tree)
    for node in tree.graph.all_nodes():
        node.name = node.name or f"{node.op_type}_{node.outputs[0].name}"
        if node.op_type == "Loop" and not any(node.inputs[1:]):
            # An omitted last input would not be written, and a Loop must have two.
            always = onnx_ir.val(f"{node.name}/always", const_value=onnx_ir.tensor(np.array(True)))
            cast(onnx_ir.Graph, node.graph).register_initializer(always)
            node.resize_inputs(2)
            node.replace_input_with(1, always)
    passes.NameFixPass()(tree)
    passes.OutputFixPass()(tree)
    _name_subgraphs_apart(tree)
    tidy = files.with_weights(onnx_ir.to_proto(tree), large)
    tidy.ir_version = max(tidy.ir_version, 9)
    del tidy.graph.value_info[:]
    recorded = {value.name: value.type.tensor_type.elem_type for value in model.graph.value_info}
    conversions.type_custom_results(tidy, recorded)
    return tidy


def _name_subgraphs_apart(tree: onnx_ir.Model) -> None:
    """ONNX lets two subgraphs use one name, and here a name stands for one tensor or node."""
    tensors, layers = set[str | None](), set[str | None]()
    for graph in tree.graphs():
        results = (output for node in graph for output in node.outputs if output.name)
        values = [*graph.inputs, *graph.initializers.values(), *results]
        groups: list[tuple[list[Any], set[str | None]]] = [(values, tensors), ([*graph], layers)]
        for items, taken in groups:
            clashing = [item for item in items if item.name in taken]
            taken.update(item.name for item in items)
            for item in clashing:
                names = (f"{item.name}_{number}" for number in itertools.count(1))
                item.name = next(name for name in names if name not in taken)
                taken.add(item.name)


def random_nodes(model: ModelProto) -> list[NodeProto]:
    """Return the nodes that draw random numbers."""
    constants = {tensor.name: tensor for tensor in model.graph.initializer}

    def is_training(node: NodeProto) -> bool:
        flag = constants.get([*node.input, "", "", ""][2])
        return bool(node.op_type == "Dropout" and flag and onnx.numpy_helper.to_array(flag).any())

    return [node for node in nodes(model.graph) if node.op_type in RANDOM or is_training(node)]
