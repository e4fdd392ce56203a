"""Rewrite any valid graph into the plain form that lowering and TensorRT expect."""

import onnx
import onnx_ir
from onnx import ModelProto, NodeProto, TensorProto
from onnx_ir.passes import common as passes

from trtforge.compiler.graph import conversions, edit, files
from trtforge.compiler.graph.editor import edit_in_place
from trtforge.compiler.graph.expansions.apply import expanded
from trtforge.compiler.graph.expansions.quantized import goes_back_to_floats
from trtforge.compiler.graph.expansions.registry import EXACT, TO_FLOATS
from trtforge.compiler.graph.suppression import limit_suppression
from trtforge.compiler.graph.walk import nodes, opset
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
    conversions.rehouse_fused_operators(plain)
    if (old := opset(plain)) >= MIN_OPSET:
        return plain, []
    note = f"Converted from opset {old} to {MIN_OPSET}."
    return tidied(edit.with_opset(plain, MIN_OPSET)), [note]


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
    passes.NameFixPass()(tree)
    passes.OutputFixPass()(tree)
    tidy = files.with_weights(onnx_ir.to_proto(tree), large)
    tidy.ir_version = max(tidy.ir_version, 9)
    del tidy.graph.value_info[:]
    recorded = {value.name: value.type.tensor_type.elem_type for value in model.graph.value_info}
    conversions.type_custom_results(tidy, recorded)
    return tidy


def random_nodes(model: ModelProto) -> list[NodeProto]:
    """Return the nodes that draw random numbers."""
    constants = {tensor.name: tensor for tensor in model.graph.initializer}

    def is_training(node: NodeProto) -> bool:
        flag = constants.get([*node.input, "", "", ""][2])
        return bool(node.op_type == "Dropout" and flag and onnx.numpy_helper.to_array(flag).any())

    return [node for node in nodes(model.graph) if node.op_type in RANDOM or is_training(node)]
