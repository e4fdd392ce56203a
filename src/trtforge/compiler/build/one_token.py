"""The forms that TensorRT-RTX runs quickest in a step that reads one token of one row.

One graph serves both the prompt and the steps, and TensorRT-RTX drops whatever is empty in a
profile. So a form is chosen by giving it all of the rows, and the other form none.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from trtforge.compiler.graph.editor import Editor
from trtforge.compiler.graph.values import END, FLOAT, Node, Value, attribute, made_by
from trtforge.core.tensors import UNFUSED, contiguous
from trtforge.runtime.drivers.loop.record import BACK, SLOTS

EPILOGUES = {"Add", "Div", "Erf", "Gelu", "Mul", "Pow", "Relu", "Sigmoid", "Sub", "Tanh"}
GEMM = {"alpha": 1, "beta": 1, "transA": 0}
# Over fewer keys than this, one fused kernel is quicker than three.
MANY_KEYS = 320


def unfuse_attention(op: Editor) -> None:
    """Make one token's attention over many keys two matmuls and a softmax.

    The fused kernel walks through all the keys in one block of threads for each head. TensorRT does
    not choose it where the softmax is an output.
    """
    for node in op.nodes("MatMul"):
        weights = node.inputs[0]
        if made_by(_behind(weights, "Cast"), "Softmax"):
            op.visit(node)
            has_many = op.Min(op.Div(op.size(weights, -1), [MANY_KEYS]), [1])
            rows = op.Mul(_rows_if_one_token(op, weights), has_many)
            shown = op.Slice(weights, [0], rows, [-2], into=f"{UNFUSED}{node.name}")
            op.add_output(shown, op.type_of(weights))


def sum_products(op: Editor) -> None:
    """Make one token's linear layers sums of products, on the weights that the prompt reads too.

    For a matmul of one row TensorRT would keep a second, transposed copy of the weights. For a sum
    it writes a kernel of its own, which also does the elementwise work around it. It does what
    follows in that kernel only if nothing reshapes the sums first, so that works on their column.
    """
    groups, columns = _siblings(op), dict[Value, Value]()
    for node in op.nodes():
        op.visit(node)
        if group := groups.get(node):
            is_gated = len(group) == 2 and _width(op, group[0]) == _width(op, group[1])
            if len(group) > 1 and not is_gated:
                _replace_joined(op, group)
                continue
            for each in group:
                column = _product(op, [each], stays_apart=each is not node)
                biases = (op.Unsqueeze(bias, [-1]) for bias in each.inputs[2:] if bias)
                columns[each.outputs[0]] = column = op.plus(column, *biases)
                op.replace(each, op.Squeeze(column, [-1]))
        elif node.op_type in EPILOGUES and not columns.keys().isdisjoint(node.inputs):
            column = op.like(node, *(columns.get(x) or op.Unsqueeze(x, [-1]) for x in node.inputs))
            if all(x in columns or (x and x.is_initializer()) for x in node.inputs):
                columns[node.outputs[0]] = column
            op.replace(node, op.Squeeze(column, [-1]))


def _siblings(op: Editor) -> dict[Node, list[Node]]:
    """Return the linear layers that read one tensor, by the first of them.

    The head is left out. It has one row in both profiles, and TensorRT's matmul is quicker for it.
    """
    by_input, of_head = defaultdict[Value, list[Node]](list), {op.by_name[BACK]}
    for node in op.nodes():
        if not of_head.isdisjoint(node.inputs):
            of_head.update(node.outputs)
        elif _is_linear(op, node):
            by_input[node.inputs[0]].append(node)
    return {group[0]: group for group in by_input.values()}


def _is_linear(op: Editor, node: Node) -> bool:
    has_matrix = node.op_type in ("Gemm", "MatMul") and len(op.weight_shape(node.inputs[1])) == 2
    return has_matrix and all(attribute(node, key, usual) == usual for key, usual in GEMM.items())


def _replace_joined(op: Editor, group: Sequence[Node]) -> None:
    """One kernel for all, such as attention's queries, keys and values."""
    whole, start = op.Squeeze(_product(op, group), [-1]), 0
    for node in group:
        end = start + _width(op, node)
        op.replace(node, op.plus(op.Slice(whole, [start], [end], [-1]), *node.inputs[2:]))
        start = end


def _product(op: Editor, layers: Sequence[Node], stays_apart: bool = False) -> Value:
    """Stage the results of some layers on one input, without their biases, as a column a row."""
    x = layers[0].inputs[0]
    kind, weight = op.type_of(x), _weight_rows(op, layers)

    def by_matmul(rows: Value) -> Value:
        # TensorRT would join two matmuls of one tensor, and part one whose results are cut in
        # three. It does either on a copy of the weights.
        rows = _fenced(op, rows, kind) if stays_apart else rows
        results = op.MatMul(rows, op.Transpose(weight, perm=[1, 0]))
        may_be_cut = sum(map(partial(_width, op), layers)) % 3 == 0
        return op.Unsqueeze(_fenced(op, results, kind) if may_be_cut else results, [-1])

    if _has_other_readers(op, x):  # Each sum's block of threads would write it out again.
        return by_matmul(x)
    rows = _rows_if_one_token(op, x)
    one, many = op.Unsqueeze(op.Slice(x, [0], rows, [-2]), [-2]), op.Slice(x, rows, [END], [-2])
    # Products are exact in fp32. Adding zeros keeps TensorRT from storing the weights that wide.
    unfolded = op.Add(weight, op.Mul(one, np.zeros((), weight.const_value.dtype.numpy())))
    products = op.Mul(op.Cast(one, to=FLOAT), op.Cast(unfolded, to=FLOAT))
    return op.Concat(op.Cast(op.ReduceSum(products, [-1]), to=kind), by_matmul(many), axis=-3)


def _fenced(op: Editor, x: Value, kind: int) -> Value:
    """Stage a tensor times a 1 that TensorRT cannot fold."""
    return op.Mul(x, op.Cast(op.Greater(op.Slice(op.by_name[SLOTS], [0], [1]), [-1]), to=kind))


def _weight_rows(op: Editor, layers: Sequence[Node]) -> Value:
    """Stage the layers' weights with a row for each result. They are copied as they are written."""

    def rows() -> ir.TensorProtocol:
        found = ((np.asarray(op.weight(n.inputs[1])), attribute(n, "transB")) for n in layers)
        return ir.tensor(np.vstack([w if is_rows else contiguous(w.T) for w, is_rows in found]))

    first: Value = layers[0].inputs[1]
    depth = op.weight_shape(first)[attribute(layers[0], "transB", 0)]
    shape = ir.Shape([sum(map(partial(_width, op), layers)), depth])
    return op.tensor(ir.LazyTensor(rows, first.const_value.dtype, shape))


def _width(op: Editor, layer: Node) -> int:
    return op.weight_shape(layer.inputs[1])[1 - attribute(layer, "transB", 0)]


def _rows_if_one_token(op: Editor, x: Value) -> Value:
    """Stage the count of a tensor's rows where the step reads one token, and otherwise 0."""
    return op.Mul(op.size(x, -2), op.Div([1], op.size(op.by_name[SLOTS], 0)))


def _behind(value: Value, *operators: str) -> Value:
    while node := made_by(value, *operators):
        value = node.inputs[0]
    return value


def _has_other_readers(op: Editor, x: Value) -> bool:
    """Whether more than linear layers read it, as a residual after a normalisation does."""
    readers = {node.op_type for each in (x, _behind(x, "Reshape")) for node in op.readers(each)}
    return not readers <= {"Gemm", "MatMul", "Reshape", "Shape"}
