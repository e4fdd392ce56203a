"""Edits that change no value, for graphs that are valid but that some tool would trip on."""

import math

from onnx import ModelProto, TensorProto, helper

from trtforge.compiler.graph import edit
from trtforge.compiler.graph.expansions.builder import FUSED
from trtforge.compiler.graph.walk import (
    attribute,
    consumers,
    is_standard,
    nodes,
    opset,
    reads,
    subgraphs,
)
from trtforge.compiler.graph.widen import FLOAT, cast

LAYOUT = {"Flatten", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
# With the opset from which each is ONNX's own.
STRAYS = {"LayerNormalization": 17, "SimplifiedLayerNormalization": math.inf}
# Those of ONNX Runtime's own operators whose results are not of their first input's type.
MAKE_FLOATS = {"DequantizeLinear", "EmbedLayerNormalization", "MatMulIntegerToFloat", "QAttention"}
RESULT_TYPES: dict[tuple[str, int], int] = {("EmbedLayerNormalization", 1): TensorProto.INT32}
ZERO_POINT_OF_RESULT = {"QGemm": 8, "QLinearConcat": 1, "QuantizeLinear": 2}


def name_outputs_apart(model: ModelProto) -> list[str]:
    """TensorRT binds by name, so an input that is passed through needs another as an output."""
    inputs, notes = {value.name for value in model.graph.input}, []
    for output in model.graph.output:
        if (name := output.name) in inputs:
            output.name = f"{name}_output"
            model.graph.node.append(helper.make_node("Identity", [name], [output.name]))
            notes.append(f'Output "{name}" is also an input, and is now called "{output.name}".')
    return notes


def spell_out_defaults(model: ModelProto) -> None:
    """TensorRT takes a Trilu with no `upper` for the lower triangle, and ONNX for the upper."""
    for node in nodes(model.graph):
        if node.op_type == "Trilu" and attribute(node, "upper") is None:
            node.attribute.append(helper.make_attribute("upper", 1))


def skip_idle_casts(model: ModelProto) -> None:
    """Weights stored in 16 bits are read through a Cast, which would hide them from lowering."""
    weights = {t.name for t in model.graph.initializer if t.data_type == FLOAT}
    idle = {
        node.output[0]: node.input[0]
        for node in model.graph.node
        if node.op_type == "Cast" and node.input[0] in weights and attribute(node, "to") == FLOAT
    }
    edit.redirect(model.graph, idle)


def cast_pixels_first(model: ModelProto) -> list[str]:
    """TensorRT can do nothing with uint8 but cast it, so a later cast moves to the input."""
    graph, readers, notes = model.graph, consumers(model.graph), []
    outputs = {output.name for output in graph.output}

    def ends_in_cast(name: str) -> bool:
        return name not in outputs and all(
            node.op_type in ("Cast", "Shape")
            or (node.op_type in LAYOUT and node.input[0] == name and ends_in_cast(node.output[0]))
            for node in readers[name]
        )

    early = [
        value.name
        for value in graph.input
        if value.type.tensor_type.elem_type == TensorProto.UINT8
        and any(node.op_type != "Cast" for node in readers[value.name])
        and ends_in_cast(value.name)
    ]
    for name in early:
        edit.redirect(graph, {name: f"{name}/fp32"})
        graph.node.insert(0, cast(name, f"{name}/fp32", FLOAT))
        notes.append(f'The uint8 input "{name}" is now cast before it is rearranged.')
    return notes


def give_subgraphs_their_weights(model: ModelProto) -> None:
    """A loop's body stays in fp32, so it cannot share weights with nodes that are lowered."""
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        for number, body in enumerate(subgraphs(node)):
            used = sorted({name for inner in nodes(body) for name in reads(inner)} & weights.keys())
            own = {name: f"{node.name}/{number}/{name}" for name in used}
            edit.redirect(body, own)
            for name in used:
                body.initializer.add().CopyFrom(weights[name])
                body.initializer[-1].name = own[name]
    edit.prune(model.graph)


def type_custom_results(model: ModelProto, recorded: dict[str, int]) -> None:
    """Type inference stops at an unknown operator. Unless recorded, it has its input's type."""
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


def rehouse_fused_operators(model: ModelProto) -> None:
    """ONNX Runtime puts a few of its own among ONNX's, where other tools then trip on them."""
    version = opset(model)
    for node in nodes(model.graph):
        if not node.domain and version < STRAYS.get(node.op_type, 0):
            node.domain = FUSED
            if all(each.domain != FUSED for each in model.opset_import):
                model.opset_import.add(domain=FUSED, version=1)
