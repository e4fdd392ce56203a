"""The nodes that must stay in fp32 when the rest of a graph goes to 16 bits."""

from collections.abc import Callable, Collection, Mapping

from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto

from trtforge.compiler.graph import edit
from trtforge.compiler.graph.multiply_adds import MULTIPLIERS
from trtforge.compiler.graph.walk import (
    SHAPE_READERS,
    activations,
    consumers,
    downstream,
    is_standard,
    producers,
    subgraphs,
)
from trtforge.compiler.graph.widen import STAYS_FP32

# A tensor's peak must lie between these. fp16 keeps half its range spare for unseen samples.
SAFE_RANGE = {"fp16": (2.0**-14, 65504 / 2), "bf16": (0.0, 1e38)}
LARGEST_EXACT_INTEGER = {"fp16": 2048, "bf16": 256}
# A guard against zero that is smaller than this would itself round to zero, or nearly.
SMALLEST_GUARD = {"fp16": 1e-6, "bf16": 0.0}
GUARDS = {"Add", "Clip", "Max"}
# Past this many radians, rounding an angle moves its sine 8 times as far as rounding the sine does.
# A position embedding of one turn is past it, and its error is the same in every sample.
WIDEST_ANGLE = 4
WAVES = {"Cos", "Sin", "Tan"}
ARITHMETIC = {"Add", "Cast", "Ceil", "Div", "Floor", "Mul", "Pow", "Range", "Sqrt", "Sub"}
INTEGERS = (TensorProto.INT32, TensorProto.INT64)
ROOTS = {"ReduceMean", "Add", "Sqrt", "Reciprocal"}
SAMPLERS = {"GridSample", "RoiAlign"}
MOST_AXES = 4  # A matmul over so few values turns or projects points.


def out_of_range(model: ModelProto, peaks: Mapping[str, float], half: str) -> list[str]:
    """Return the nodes that read or write values which the 16-bit type cannot hold."""
    graph, types, moving = model.graph, edit.element_types(model), activations(model.graph)
    least, most = SAFE_RANGE[half]
    unsafe = {n for n, peak in peaks.items() if peak > most or (0 < peak < least and n in moving)}
    for node in graph.node:
        first, result = next(iter(node.input), ""), node.output[0]
        constants = [peaks.get(name, 0) for name in node.input if name not in moving]
        if node.op_type in GUARDS and any(0 < c < SMALLEST_GUARD[half] for c in constants):
            unsafe.add(result)
        elif node.op_type == "Cast" and types.get(first) in INTEGERS:
            unsafe.update([result] if peaks.get(result, 0) > LARGEST_EXACT_INTEGER[half] else [])
    return [
        node.name
        for node in graph.node
        if node.op_type not in SHAPE_READERS and unsafe.intersection([*node.input, *node.output])
    ]


def wide_angles(
    model: ModelProto, peaks: Mapping[str, float], is_short: Callable[[NodeProto], bool]
) -> list[str]:
    """Return the sines and cosines of wide angles, and the arithmetic that makes those.

    That goes back through short matmuls, such as an outer product, and ends at a long one.
    """
    graph, made_by = model.graph, producers(model.graph)
    waves = [
        n for n in graph.node if n.op_type in WAVES and peaks.get(n.input[0], 0) > WIDEST_ANGLE
    ]
    kept, pending = {node.name for node in waves}, [node.input[0] for node in waves]
    while pending:
        node = made_by.get(name := pending.pop())
        if node is None or name not in peaks or node.name in kept or subgraphs(node):
            continue
        kept.add(node.name)
        if is_short(node) if node.op_type in MULTIPLIERS else node.op_type not in WAVES:
            pending += node.input
    return [node.name for node in graph.node if node.name in kept]


def mean_squares(model: ModelProto) -> list[str]:
    """Return the nodes of each RMS normalisation up to its root, as transformers computes them.

    A language model's states have outliers on rare tokens, whose squares no calibration foresees.
    """
    readers, kept = consumers(model.graph), []
    for node in (node for node in model.graph.node if node.op_type == "Pow"):
        chain = [node]
        while len(following := readers[chain[-1].output[0]]) == 1 and following[0].op_type in ROOTS:
            chain += following
        kept += [each.name for each in chain] if "ReduceMean" in (n.op_type for n in chain) else []
    return kept


def untyped(model: ModelProto, known: Mapping[str, ValueInfoProto]) -> list[str]:
    """Return the nodes whose results ONNX cannot type, because one of them breaks its schema."""
    typed = {name for name, value in known.items() if value.type.tensor_type.elem_type}
    return [n.name for n in model.graph.node if not typed.issuperset(filter(None, n.output))]


def never_lowered(model: ModelProto) -> list[str]:
    """Return the nodes that stay in fp32 whatever their values.

    They are arithmetic on shapes, which 16 bits would round; operators of unknown types; and the
    statistics that a rewrite has spelled out.
    """
    graph = model.graph
    sizes = [node.output[0] for node in graph.node if node.op_type in SHAPE_READERS]
    derived = downstream(graph, sizes) - activations(graph)
    return [
        node.name
        for node in graph.node
        if (node.op_type in ARITHMETIC and node.output[0] in derived)
        or not is_standard(node)
        or node.name.startswith(STAYS_FP32)
    ]


def coordinates(
    model: ModelProto,
    known: Mapping[str, ValueInfoProto],
    handoffs: Collection[str],
    is_short: Callable[[NodeProto, int], bool],
) -> list[str]:
    """Return the nodes that sample at coordinates, and those from the last matmul to a position.

    A position is a coordinate, a float that becomes an index, or what the host selects by. In fp16
    the steps between numbers past 2,048, or near 1 in a frame that wide, are whole pixels.
    """
    graph, made_by = model.graph, producers(model.graph)
    types = {name: value.type.tensor_type.elem_type for name, value in known.items()}
    samplers = [node for node in graph.node if node.op_type in SAMPLERS]
    kept, pending = {node.name for node in samplers}, [*handoffs, *(n.input[1] for n in samplers)]
    for node in graph.node:
        if node.op_type == "Cast" and types.get(node.output[0]) in INTEGERS:
            pending += node.input

    def is_transform(node: NodeProto) -> bool:
        if node.op_type in ("Einsum", "Gemm"):
            return is_short(node, MOST_AXES)
        dims = [*known[node.input[0]].type.tensor_type.shape.dim] if node.input[0] in known else []
        return node.op_type == "MatMul" and bool(dims) and 0 < dims[-1].dim_value <= MOST_AXES

    while pending:
        name = pending.pop()
        node = made_by.get(name) if types.get(name) == TensorProto.FLOAT else None
        if (
            node
            and node.name not in kept
            and (node.op_type not in MULTIPLIERS or is_transform(node))
        ):
            kept.add(node.name)
            pending += node.input
    return [node.name for node in graph.node if node.name in kept]
