"""Run a lowered graph on a CPU with the rounding that its types imply.

ONNX Runtime by itself computes fp16 graphs in fp32, which hides overflow, and has almost no
bf16 kernels. So the graph is widened to fp32, and each 16-bit tensor is rounded as it is made.
A long sum in fp16 also gets the error of rounding its running total.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from onnx import GraphProto, ModelProto, helper, numpy_helper

from trtforge.compiler.graph import edit
from trtforge.compiler.graph.multiply_adds import TENSOR_CORE_OPS
from trtforge.compiler.graph.session import Session
from trtforge.compiler.graph.walk import graphs, nodes, reads
from trtforge.compiler.graph.widen import FLOAT, widened
from trtforge.compiler.precision.half_sums import long_sums, sum_error

WEIGHT_OPS = {"Cast", "DequantizeLinear", "QuantizeLinear", "Transpose"}


def emulator(model: ModelProto, tf32: bool = False, libraries: Sequence[str] = ()) -> Session:
    """Return a callable that runs a lowered graph with its rounding."""
    return Session(emulated(model, tf32), libraries)


def emulated(model: ModelProto, tf32: bool = False) -> ModelProto:
    """Return the fp32 graph that rounds as a lowered one would."""
    wide = widened(model, rounding=True)
    sums = long_sums(model)
    for graph in reversed(list(graphs(wide.graph))):
        _add_errors_of_sums(graph, sums)
    if tf32:
        types = edit.element_types(model)
        quantized = {n.output[0] for n in nodes(model.graph) if n.op_type == "DequantizeLinear"}
        full = {name for name, kind in types.items() if kind == FLOAT} - quantized
        for graph in reversed(list(graphs(wide.graph))):
            _round_operands_to_tf32(graph, full)
    _compute_weights_once(wide)
    return wide


def _add_errors_of_sums(graph: GraphProto, sums: Mapping[str, int]) -> None:
    rewritten = []
    for node in graph.node:
        rewritten.append(node)
        if node.name in sums and node.op_type in TENSOR_CORE_OPS:
            result, node.output[0] = node.output[0], f"{node.output[0]}/sum"
            rewritten += sum_error(node.output[0], result, sums[node.name])
    edit.set_nodes(graph, rewritten)


def _round_operands_to_tf32(graph: GraphProto, full: set[str]) -> None:
    """Veltkamp's split: with c = x * (2**13 + 1), c - (c - x) is x with a 10-bit fraction."""
    rewritten = []
    for node in graph.node:
        operands = node.input[:2] if node.op_type in TENSOR_CORE_OPS else ()
        for index in range(len(operands) if full.issuperset(operands) else 0):
            x, at = node.input[index], f"{node.output[0]}/tf32_{index}"
            graph.initializer.append(numpy_helper.from_array(np.array(2**13 + 1, "f"), f"{at}/k"))
            rewritten += [
                helper.make_node("Mul", [x, f"{at}/k"], [f"{at}/c"]),
                helper.make_node("Sub", [f"{at}/c", x], [f"{at}/d"]),
                helper.make_node("Sub", [f"{at}/c", f"{at}/d"], [at]),
            ]
            node.input[index] = at
        rewritten.append(node)
    edit.set_nodes(graph, rewritten)


def _compute_weights_once(model: ModelProto) -> None:
    """With optimisations off, ONNX Runtime would quantise every weight again on every run."""
    graph = model.graph
    constant = {tensor.name for tensor in graph.initializer}
    outputs = {output.name for output in graph.output}
    fixed, moving = [], []
    for node in graph.node:
        foldable = node.op_type in WEIGHT_OPS or "/tf32_" in node.output[0]
        if foldable and constant.issuperset(reads(node)) and outputs.isdisjoint(node.output):
            constant.update(node.output)
            fixed.append(node)
        else:
            moving.append(node)
    made = {name for node in fixed for name in node.output}
    wanted = sorted(made.intersection(name for node in moving for name in reads(node)))
    if not wanted:
        return
    part = ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
    part.graph.node.extend(fixed)
    used = {name for node in fixed for name in node.input}
    for tensor in graph.initializer:
        if tensor.name in used:
            part.graph.initializer.add().CopyFrom(tensor)
    edit.add_outputs(part, wanted)
    values = Session(part)({})
    edit.set_nodes(graph, moving)
    edit.prune(graph)
    for name in wanted:
        graph.initializer.add().CopyFrom(numpy_helper.from_array(values.pop(name), name))
