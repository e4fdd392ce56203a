"""The fused operators that ONNX Runtime's optimisers leave in a graph."""

import math

import numpy as np

from trtforge.compiler.graph.editor import Editor
from trtforge.compiler.graph.expansions.registry import FUSED, expands
from trtforge.compiler.graph.values import END, FLOAT, INT32, INT64, Value, padded, sizes

TINY_EPSILON = 1e-12


@expands("Gelu", "BiasGelu", domain=FUSED)
def gelu(op: Editor, x: Value, bias: Value = None) -> Value:
    """Write GELU by the error function."""
    x = op.plus(x, bias)
    return op.Mul(op.Mul(x, op.Add(op.Erf(op.Div(x, math.sqrt(2))), 1.0)), 0.5)


@expands("FastGelu", domain=FUSED)
def fast_gelu(op: Editor, x: Value, bias: Value = None) -> Value:
    """Write GELU by the tanh formula."""
    x = op.plus(x, bias)
    inner = op.Mul(op.Add(x, op.Mul(op.Pow(x, 3.0), 0.044715)), math.sqrt(2 / math.pi))
    return op.Mul(op.Mul(x, op.Add(op.Tanh(inner), 1.0)), 0.5)


@expands("QuickGelu", domain=FUSED)
def quick_gelu(op: Editor, x: Value) -> Value:
    """Write GELU by a sigmoid."""
    return op.Mul(x, op.Sigmoid(op.Mul(x, op.attribute("alpha", 1.702))))


@expands("GatherND", "GridSample", "LayerNormalization", "Range", "Trilu", domain=FUSED)
def since_standardised(op: Editor, *inputs: Value) -> Value:
    """Use the standard operator, for those that ONNX has taken over as they were."""
    own = op.attributes()
    if op.node.op_type == "GridSample" and op.model.opset_imports[""] >= 20:
        own["mode"] = op.attribute("mode", "bilinear").removeprefix("bi")
    return op.make(op.node.op_type, *inputs, outputs=len(op.node.outputs), **own)


def _by_root_mean_square(op: Editor, x: Value, gain: Value, epsilon: float) -> Value:
    power = op.ReduceMean(op.Mul(x, x), [-1])
    return op.Mul(op.Div(x, op.Sqrt(op.Add(power, op.attribute("epsilon", epsilon)))), gain)


def _layer_norm(op: Editor, x: Value, gain: Value, bias: Value) -> Value:
    return op.LayerNormalization(x, gain, bias, epsilon=op.attribute("epsilon", TINY_EPSILON))


@expands("SimplifiedLayerNormalization", domain=FUSED)
def rms_norm(op: Editor, x: Value, gain: Value) -> Value:
    """Write out an RMS normalisation over the last axis."""
    is_last = op.attribute("axis", -1) in (-1, len(sizes(x) or ()) - 1)
    return _by_root_mean_square(op, x, gain, 1e-5) if is_last and not op.needs_output(1) else None


@expands("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=FUSED)
def norm_of_a_sum(op: Editor, x: Value, skip: Value, gain: Value, *rest: Value) -> Value:
    """Write out the normalisation of a residual sum. Its fourth output is the sum."""
    if op.needs_output(1, 2):
        return None
    if "Simplified" in op.node.op_type:
        total = op.plus(x, *rest, skip)
        return _by_root_mean_square(op, total, gain, TINY_EPSILON), None, None, total
    shift, bias = padded(rest, 2)
    total = op.plus(x, bias, skip)
    return _layer_norm(op, total, gain, shift), None, None, total


@expands("EmbedLayerNormalization", domain=FUSED)
def embeddings(op: Editor, *inputs: Value) -> Value:
    """Write out BERT's embeddings. The second output is the length of each row's text."""
    ids, segments, words, table, kinds, gain, bias, mask, positions = padded(inputs, 9)
    total = op.plus(
        op.Gather(words, ids),
        op.Gather(table, positions or op.count(ids, 1)),
        segments and op.Gather(kinds, segments),
    )
    lengths = op.ReduceSum(op.Cast(mask or op.Sub(ids, ids), to=INT32), [1], keepdims=0)
    return _layer_norm(op, total, gain, bias), lengths, total


def activated(op: Editor, x: Value) -> Value:
    """Apply the activation that a fused convolution or Gemm names."""
    name, given = op.attribute("activation"), op.attribute("activation_params", ())
    if name == "Clip":
        return op.Clip(x, *given)
    own = dict(zip(("alpha", "beta"), given, strict=False))
    own |= {k: v for k in ("alpha", "beta") if (v := op.attribute(f"activation_{k}")) is not None}
    return op.make(name, x, **own) if name else x


@expands("FusedConv", "FusedGemm", domain=FUSED)
def layer_and_activation(op: Editor, *inputs: Value) -> Value:
    """Write a convolution or a Gemm and its activation apart. A fourth input is added to it."""
    own = {k: v for k, v in op.attributes().items() if not k.startswith("activation")}
    layer = op.make(op.node.op_type.removeprefix("Fused"), *inputs[:3], **own)
    return activated(op, op.plus(layer, *inputs[3:]))


@expands("FusedMatMul", "TransposeMatMul", domain=FUSED)
def transposed_matmul(op: Editor, *operands: Value) -> Value:
    """Write a fused matmul as Transposes, a MatMul and a scale.

    Each operand may have its last two axes swapped, and its first moved behind the batch's.
    """
    turned = []
    for side, x in zip("AB", operands, strict=True):
        swaps, moves = op.attribute(f"trans{side}"), op.attribute(f"transBatch{side}")
        order = list(range(len(sizes(x) or ())))
        if (swaps or moves) and not order:
            return None
        order = [*order[1:-1], 0, order[-1]] if moves else order
        order = [*order[:-2], *order[:-3:-1]] if swaps else order
        turned.append(op.Transpose(x, perm=order) if swaps or moves else x)
    alpha = op.attribute("alpha", 1.0)
    return op.MatMul(*turned) if alpha == 1 else op.Mul(op.MatMul(*turned), alpha)


def _attend(op: Editor, parts: list[Value], mask: Value, bias: Value) -> Value:
    """Each part is [batch, tokens, width]. A mask holds lengths, or ones and zeros."""
    rank = len(sizes(mask) or ())
    if op.needs_output(1, 2, 3) or op.attribute("do_rotary") or (mask and rank not in (1, 2, 3)):
        return None
    query, key, value = (op.Reshape(x, [0, 0, op.attribute("num_heads"), -1]) for x in parts)
    scale = op.attribute("scale") or op.Pow(op.Cast(op.size(query, 3), to=FLOAT), -0.5)
    scores = op.MatMul(op.Transpose(query, perm=[0, 2, 1, 3]), op.Transpose(key, perm=[0, 2, 3, 1]))
    scores, hidden = op.plus(op.Mul(scores, scale), bias), op.attribute("mask_filter_value", -1e4)
    if rank == 1:
        seen = op.Less(op.count(key, 1), op.Reshape(op.Cast(mask, to=INT64), [-1, 1, 1, 1]))
    elif mask:
        seen = op.Unsqueeze(op.Greater(op.Cast(mask, to=INT64), 0), [1, 2][: 4 - rank])
    if mask:
        scores = op.Add(scores, op.Where(seen, 0.0, hidden))
    if op.attribute("unidirectional"):
        is_past = op.LessOrEqual(op.count(key, 1), op.Unsqueeze(op.count(query, 1), [1]))
        scores = op.Add(scores, op.Where(is_past, 0.0, np.finfo(np.float32).min))
    mixed = op.MatMul(op.Softmax(scores, axis=-1), op.Transpose(value, perm=[0, 2, 1, 3]))
    return op.Reshape(op.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, -1])


@expands("Attention", domain=FUSED)
def attention_with_projections(op: Editor, *inputs: Value) -> Value:
    """Write out attention whose weights are the query's, the key's and the value's side by side."""
    x, weights, shifts, mask, past, bias = padded(inputs, 6)
    matrix, vector = op.constant(weights), op.constant(shifts)
    if past or matrix is None or (shifts and vector is None):
        return None
    cuts = np.cumsum(op.attribute("qkv_hidden_sizes", [matrix.shape[1] // 3] * 3))[:2]
    vectors = [None] * 3 if vector is None else np.split(vector, cuts)
    pairs = zip(np.split(matrix, cuts, axis=1), vectors, strict=True)
    return _attend(op, [op.plus(op.MatMul(x, w), b) for w, b in pairs], mask, bias)


@expands("MultiHeadAttention", domain=FUSED)
def attention(op: Editor, *inputs: Value) -> Value:
    """Write out attention whose one bias is the query's, the key's and the value's end to end."""
    query, key, value, shifts, mask, bias, past = padded(inputs, 7)
    parts = [query, key, value]
    if past or any(len(sizes(each) or ()) != 3 for each in parts):
        return None
    if shifts:
        first = op.size(query, 2)
        ends = [[0], first, op.Add(first, first), [END]]
        parts = [op.Add(x, op.Slice(shifts, *ends[n : n + 2])) for n, x in enumerate(parts)]
    return _attend(op, parts, mask, bias)
