"""Attention in the form that TensorRT runs with no copies in between.

Its attention kernel reads queries, keys and values where their matmul left them only if no bias
is added on the way.
"""

import numpy as np

from trtforge.compiler.graph.observed_editor import ObservedEditor
from trtforge.compiler.graph.values import Value, attribute
from trtforge.compiler.rewrites import rewrite
from trtforge.compiler.rewrites.attention import Site, same_heads, spelled_out_sites
from trtforge.compiler.rewrites.biases import MOVES, Inputs, Projection
from trtforge.compiler.rewrites.heads import attend, fused_sites
from trtforge.core.tensors import Array

GEMM = {"alpha": 1, "beta": 1, "transA": 0}


@rewrite("projections", order=210, size_sensitive=True)
def fold_projections(op: ObservedEditor) -> None:
    """Fold gains and biases into the weights of attention's query, key and value."""
    found = [
        (site, three)
        for site in (*fused_sites(op), *spelled_out_sites(op))
        if len(three := [p for x in site.operands if (p := _projection(op, x))]) == 3
        if site.first is site.last or any(each.bias.any() for each in three)
    ]
    wanted = (x for site, three in found for x in (*site.operands, *(p.result for p in three)))
    values, inputs = op.evaluate(wanted), Inputs(op)
    for site, three in found:
        if not _narrow(op, site, three, values):
            continue
        operands = []
        for role, each, scale in zip("qkv", three, (site.scale, 1, 1), strict=True):
            x, weight, tokens_first = inputs.without_bias(each)
            x = op.MatMul(x, (weight * scale).astype("f"), name=f"{each.matmul.name}/{role}")
            order = [1, 2, 0, 3] if tokens_first else [0, 2, 1, 3]
            operands.append(op.Transpose(op.Reshape(x, [0, 0, *each.heads]), perm=order))
        query, key, value = operands
        scores = op.MatMul(query, op.Transpose(key, perm=[0, 1, 3, 2]))
        if site.first is site.last:
            op.replace(site.last, attend(op, site.last, scores, value))
        else:
            op.replace(site.first, scores)
            op.replace(site.last, op.like(site.last, site.last.inputs[0], value))


def _projection(op: ObservedEditor, result: Value) -> Projection | None:
    while move := op.source(result, *MOVES):
        if move.op_type == "Gather" and op.weight(move.inputs[1]) is None:
            return None  # Another input may put the tokens in another order.
        result = move.inputs[0]
    choices: list[tuple[Value, Array | None]] = [(result, np.zeros(1))]
    if add := op.source(result, "Add"):
        choices = [(add.inputs[i], op.weight(add.inputs[1 - i])) for i in (0, 1)]
    for raw, bias in choices:
        matmul = op.source(raw, "Gemm", "MatMul")
        weight = op.weight(matmul.inputs[1]) if matmul else None
        if not matmul or weight is None or bias is None or weight.ndim != 2 or bias.ndim > 1:
            continue
        x, own = matmul.inputs[0], [op.weight(each) for each in matmul.inputs[2:] if each]
        if len(op.shapes[x]) == 2 and (flat := op.source(x, "Reshape")):
            x = flat.inputs[0]
        weight = weight.T if attribute(matmul, "transB", 0) else weight
        usual = [attribute(matmul, key, value) == value for key, value in GEMM.items()]
        usual += [each is not None and each.ndim < 2 for each in own]
        if all(usual) and op.shapes[x][2:] == weight.shape[:1]:
            bias = np.broadcast_to(sum(map(np.asarray, own), bias), weight.shape[1:])
            return Projection(matmul, x, result, weight, bias)
    return None


def _narrow(
    op: ObservedEditor, site: Site, three: list[Projection], values: dict[Value, Array]
) -> bool:
    """Leave each projection only the run of columns that its heads are, found by their values."""
    operands = [values[x] for x in site.operands]
    if not same_heads([each.shape for each in operands]):
        return False
    if operands[0].shape[1] == 1:  # TensorRT would no longer see attention in one head's matmuls.
        return False
    if site.first is not site.last:
        operands[1] = operands[1].swapaxes(2, 3)
    for each, heads in zip(three, operands, strict=True):
        joined = heads.transpose(0, 2, 1, 3).reshape(len(heads), heads.shape[2], -1)
        result = values[each.result].reshape(*op.shapes[each.source][:2], -1)
        width = joined.shape[-1]
        positions = [
            (slice(start, start + width), tokens_first)
            for start in range(0, result.shape[-1], width)
            for tokens_first, layout in enumerate((joined, joined.swapaxes(0, 1)))
            if np.array_equal(result[..., start : start + width], layout)
        ]
        if len(positions) != 1:
            return False
        ((own, tokens_first),) = positions
        each.weight, each.bias = each.weight[:, own].astype("d"), each.bias[own]
        each.heads, each.tokens_first = heads.shape[1::2], bool(tokens_first)
    return True
