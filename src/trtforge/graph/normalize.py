"""Rewrite any valid graph into the plain form that ModelOpt and TensorRT expect."""

import onnx
import onnx_ir
from onnx import ModelProto, TensorProto
from onnx_ir.passes import common as passes

from trtforge.errors import TrtforgeError, UnsupportedError, explained
from trtforge.graph import conversions, edit, files
from trtforge.graph.walk import describe, nodes, opset
from trtforge.graph.widen import HALVES, float_types, restore_interface, widened

MIN_OPSET = 19  # The first with fp8, and with 16-bit quantisation scales.
RANDOM = {
    "Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform",
    "RandomUniformLike",
}  # fmt: skip


def normalized(model: ModelProto) -> tuple[ModelProto, list[str]]:
    """A copy that computes in fp32 at a recent opset with every node named, and what changed."""
    notes = []
    with explained("the graph is not valid ONNX.", "Export the model again."):
        plain = tidied(model)
    if not opset(plain):  # Every node is of another domain, as in a scikit-learn export.
        plain.opset_import.add(domain="", version=MIN_OPSET)
    if opset(plain) < MIN_OPSET:
        notes.append(f"Converted from opset {opset(plain)} to {MIN_OPSET}.")
        plain = tidied(with_opset(plain, MIN_OPSET))
    if found := float_types(plain):
        wide = widened(plain)
        conversions.skip_idle_casts(wide)
        restore_interface(wide, plain, keep=HALVES)
        plain = tidied(wide)
        if TensorProto.DOUBLE in found:
            notes.append("TensorRT has no float64, so those tensors, inputs included, are float32.")
        if found.intersection(HALVES):
            notes.append("The source holds 16-bit values: fp32 widens them and adds no accuracy.")
    notes += conversions.cast_pixels_first(plain)
    conversions.spell_out_defaults(plain)
    conversions.give_subgraphs_their_weights(plain)
    return plain, notes


def tidied(model: ModelProto) -> ModelProto:
    """Sorted, inlined and uniquely named, with constants as weights and nothing unused."""
    bare, large = files.skeleton(model)
    for stub in bare.graph.initializer:
        if stub.name in large:
            stub.external_data.add(key="location", value=files.WEIGHTS)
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


def with_opset(model: ModelProto, version: int) -> ModelProto:
    """A copy, converted to an opset."""
    bare, large = files.skeleton(model)
    way_out = f"Export the model again at opset {version} or later."
    what = f"cannot convert the graph from opset {opset(model)} to {version}."
    with explained(what, way_out, UnsupportedError):
        return files.with_weights(onnx.version_converter.convert_version(bare, version), large)


def at_least_opset(model: ModelProto, version: int) -> ModelProto:
    """A copy, converted if it is older."""
    newer = with_opset(model, version) if opset(model) < version else edit.copy(model)
    newer.ir_version = max(newer.ir_version, files.NEWEST_IR)
    return newer


def refuse_randomness(model: ModelProto) -> None:
    """Stop at the first node that draws random numbers."""
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in nodes(model.graph):
        training = node.op_type == "Dropout" and constants.get(([*node.input, "", ""])[2])
        if node.op_type in RANDOM or (training and onnx.numpy_helper.to_array(training).any()):
            raise TrtforgeError(
                f"node {describe(node)} draws random numbers.",
                "TensorRT and ONNX Runtime cannot draw the same ones, so no engine could be "
                "validated.",
                "Export the model in evaluation mode, or pass the noise in as an input.",
            )
