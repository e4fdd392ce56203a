"""Edits that change no value, for graphs that are valid but that some tool would trip on."""

import math

from onnx import ModelProto, TensorProto, helper
from onnx_ir import DataType

from trtforge.compiler.graph import edit
from trtforge.compiler.graph.editor import Editor, Pass
from trtforge.compiler.graph.expansions.registry import EXACT, FUSED, MMDEPLOY, TENSORRT
from trtforge.compiler.graph.values import FLOAT, Value, attribute, subgraphs
from trtforge.compiler.graph.walk import is_standard, nodes, opset
from trtforge.compiler.graph.widen import HALVES

LAYOUT = {"Flatten", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
# With the opset from which each is ONNX's own.
STRAYS = {"LayerNormalization": 17, "SimplifiedLayerNormalization": math.inf}
# Those of ONNX Runtime's own operators whose results are not of their first input's type.
MAKE_FLOATS = {"DequantizeLinear", "EmbedLayerNormalization", "MatMulIntegerToFloat", "QAttention"}
RESULT_TYPES: dict[tuple[str, int], int] = {
    ("EmbedLayerNormalization", 1): TensorProto.INT32,
    ("BatchedNMS_TRT", 0): TensorProto.INT32,
    ("BatchedNMSDynamic_TRT", 0): TensorProto.INT32,
    **{("EfficientNMS_TRT", number): TensorProto.INT32 for number in (0, 3)},
    **{("EfficientIdxNMS_TRT", number): TensorProto.INT32 for number in (0, 3, 4)},
    **{("TRTBatchedNMS", number): TensorProto.INT64 for number in (1, 2)},
}
PLUGIN_DOMAINS = (TENSORRT, MMDEPLOY)
ZERO_POINT_OF_RESULT = {"QGemm": 8, "QLinearConcat": 1, "QuantizeLinear": 2}


def name_outputs_apart(model: ModelProto) -> list[str]:
    """Rename each output that is also an input, since TensorRT binds by name. Return notes."""
    inputs, notes = {value.name for value in model.graph.input}, []
    for output in model.graph.output:
        if (name := output.name) in inputs:
            output.name = f"{name}_output"
            model.graph.node.append(helper.make_node("Identity", [name], [output.name]))
            notes.append(f'Output "{name}" is also an input, and is now called "{output.name}".')
    return notes


def spell_out_defaults(op: Editor) -> None:
    """Give each Trilu its `upper`. TensorRT's default is the lower triangle, unlike ONNX's."""
    for node in op.nodes("Trilu", nested=True):
        if attribute(node, "upper") is None:
            op.set_attribute(node, "upper", 1)


def skip_idle_casts(op: Editor) -> None:
    """Drop the Cast after a weight that was stored in 16 bits, which hides it from lowering."""
    for node in op.nodes("Cast"):
        weight: Value = node.inputs[0]
        if weight.is_initializer() and weight.dtype == attribute(node, "to") == FLOAT:
            op.redirect(node.outputs[0], weight)


def restore_halves(original: ModelProto) -> Pass:
    """Return a pass that gives a widened graph its 16-bit inputs and outputs back, with casts."""
    ports = (*reversed(original.graph.input), *original.graph.output)
    was = {port.name: port.type.tensor_type.elem_type for port in ports}

    def restore(op: Editor) -> None:
        for name in (name for name, kind in was.items() if kind in HALVES):
            port = wide = op.by_name[name]
            stem = name
            while f"{stem}/fp32" in op.by_name:  # The graph may have been through this before.
                stem += "_"
            if port.is_graph_input():
                op.redirect(port, op.cast(port, FLOAT, f"{stem}/fp32"))
            else:
                port = op.Cast(wide, to=was[name], into=name, name=f"{stem}/cast")
                op.follow(wide, port, f"{stem}/fp32")
                op.redirect(port, wide)
            port.dtype = DataType(was[name])

    return restore


def cast_pixels_first(op: Editor) -> None:
    """Move a later cast of a uint8 input to the input, since TensorRT can only cast that type."""

    def ends_in_cast(value: Value) -> bool:
        return not value.is_graph_output() and all(
            node.op_type in ("Cast", "Shape")
            or (node.op_type in LAYOUT and node.inputs[0] is value and ends_in_cast(*node.outputs))
            for node in op.readers(value)
        )

    for x in op.graph.inputs:
        is_moved = any(node.op_type != "Cast" for node in op.readers(x))
        if x.dtype == TensorProto.UINT8 and is_moved and ends_in_cast(x):
            op.redirect(x, op.cast(x, FLOAT, f"{x.name}/fp32"))
            op.notes.append(f'The uint8 input "{x.name}" is now cast before it is rearranged.')


def give_subgraphs_weights(op: Editor) -> None:
    """Give each subgraph its own copy of the weights that it reads.

    Shape inference does not see the values of an outer graph's weights.
    """
    for node in op.nodes():
        for number, body in enumerate(subgraphs(node)):
            for inner in body.all_nodes():
                for index, value in enumerate(inner.inputs):
                    if value and value.is_initializer() and value.graph is op.graph:
                        name = f"{node.name}/{number}/{value.name}"
                        if name not in body.initializers:
                            body.register_initializer(op.tensor(op.weight(value), name))
                        op.set_input(inner, index, body.initializers[name])


def type_custom_results(model: ModelProto, recorded: dict[str, int]) -> None:
    """Declare the output types of custom operators, at which type inference stops.

    An output whose type was not `recorded` usually gets that of the first input.
    """
    types: dict[str, int] = {}
    for node in (node for node in model.graph.node if not is_standard(node)):
        first = next(iter(node.input), "")
        types = types if types.get(first) else edit.element_types(model)
        usual = FLOAT if node.op_type in MAKE_FLOATS else types.get(first) or FLOAT
        for number, name in enumerate(node.output):
            if name and not types.get(name):
                guess = RESULT_TYPES.get((node.op_type, number), usual)
                if node.op_type in ZERO_POINT_OF_RESULT:
                    zero = [*node.input, *[""] * 9][ZERO_POINT_OF_RESULT[node.op_type]]
                    guess = types.get(zero, FLOAT)
                types[name] = recorded.get(name) or guess
                model.graph.value_info.append(
                    helper.make_tensor_value_info(name, types[name], None)
                )


def rehouse_operators(model: ModelProto) -> None:
    """Move ONNX Runtime's own operators and known plugin nodes to the domains that they belong to.

    Other tools trip on them in ONNX's domain. TensorRT finds a plugin by its name alone, so
    exporters put one in any domain.
    """
    version = opset(model)
    plugins = {operator: domain for domain, operator in EXACT if domain in PLUGIN_DOMAINS}
    for node in nodes(model.graph):
        if not node.domain and version < STRAYS.get(node.op_type, 0):
            node.domain = FUSED
        elif node.op_type in plugins:
            node.domain = plugins[node.op_type]
    declare_domains(model)


def declare_domains(model: ModelProto) -> None:
    """Import each domain that a node uses. TensorRT does without that, and ONNX's tools do not."""
    declared = {"", "ai.onnx", *(each.domain for each in model.opset_import)}
    for domain in sorted({node.domain for node in nodes(model.graph)} - declared):
        model.opset_import.add(domain=domain, version=1)
