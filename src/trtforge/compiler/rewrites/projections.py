"""Attention in the form that TensorRT runs with no copies in between.

Its attention kernel reads queries, keys and values where their product left them only if no bias
is added on the way.
"""

import numpy as np

from trtforge.compiler.graph.walk import attribute
from trtforge.compiler.rewrites.attention import Product, products, same_heads
from trtforge.compiler.rewrites.biases import MOVES, Inputs, Projection
from trtforge.compiler.rewrites.draft import Draft, ints
from trtforge.compiler.rewrites.heads import attend, fused_products
from trtforge.core.tensors import Array, Arrays

GEMM = {"alpha": 1, "beta": 1, "transA": 0}


def fold_projections(draft: Draft) -> None:
    """Fold gains and biases into the weights of attention's query, key and value."""
    found = [
        (site, three)
        for site in (*fused_products(draft), *products(draft))
        if len(three := [p for name in site.operands if (p := _projection(draft, name))]) == 3
        if site.first is site.last or any(each.bias.any() for each in three)
    ]
    names = {n for site, three in found for n in (*site.operands, *(p.result for p in three))}
    values, inputs = draft.values(names) if names else {}, Inputs(draft)
    for site, three in found:
        if not _narrow(draft, site, three, values):
            continue
        operands = []
        for role, each, scale in zip("qkv", three, (site.scale, 1, 1), strict=True):
            x, weight, tokens_first = inputs.without_bias(each)
            x = draft.add(
                "MatMul", x, (weight * scale).astype("f"), name=f"{each.product.name}/{role}"
            )
            x = draft.add("Reshape", x, ints(0, 0, *each.heads))
            order = [1, 2, 0, 3] if tokens_first else [0, 2, 1, 3]
            operands.append(draft.add("Transpose", x, perm=order))
        query, key, value = operands
        scores = draft.add("MatMul", query, draft.add("Transpose", key, perm=[0, 1, 3, 2]))
        if site.first is site.last:
            attend(draft, site.last, scores, value)
        else:
            draft.replace(site.first)
            draft.like(site.last, site.last.input[0], value)
        draft.replace(site.last)


def _projection(draft: Draft, name: str) -> Projection | None:
    while move := draft.source(name, *MOVES):
        if move.op_type == "Gather" and draft.constant(move.input[1]) is None:
            return None  # Another input may put the tokens in another order.
        name = move.input[0]
    choices: list[tuple[str, Array | None]] = [(name, np.zeros(1))]
    if add := draft.source(name, "Add"):
        choices = [(add.input[i], draft.constant(add.input[1 - i])) for i in (0, 1)]
    for raw, bias in choices:
        product = draft.source(raw, "Gemm", "MatMul")
        weight = draft.constant(product.input[1]) if product else None
        if not product or weight is None or bias is None or not weight.ndim == 2 > bias.ndim:
            continue
        x, own = product.input[0], [draft.constant(each) for each in product.input[2:] if each]
        if len(draft.shapes[x]) == 2 and (flat := draft.source(x, "Reshape")):
            x = flat.input[0]
        weight = weight.T if attribute(product, "transB", 0) else weight
        usual = [attribute(product, key, value) == value for key, value in GEMM.items()]
        usual += [each is not None and each.ndim < 2 for each in own]
        if all(usual) and draft.shapes[x][2:] == weight.shape[:1]:
            bias = np.broadcast_to(sum(map(np.asarray, own), bias), weight.shape[1:])
            return Projection(product, x, name, weight, bias)
    return None


def _narrow(draft: Draft, site: Product, three: list[Projection], values: Arrays) -> bool:
    """Leave each projection only the run of columns that its heads are, found by their values."""
    operands = [values[name] for name in site.operands]
    if not same_heads([each.shape for each in operands]):
        return False
    if site.first is not site.last:
        operands[1] = operands[1].swapaxes(2, 3)
    for each, heads in zip(three, operands, strict=True):
        joined = heads.transpose(0, 2, 1, 3).reshape(len(heads), heads.shape[2], -1)
        result = values[each.result].reshape(*draft.shapes[each.source][:2], -1)
        width = joined.shape[-1]
        places = [
            (slice(start, start + width), tokens_first)
            for start in range(0, result.shape[-1], width)
            for tokens_first, layout in enumerate((joined, joined.swapaxes(0, 1)))
            if np.array_equal(result[..., start : start + width], layout)
        ]
        if len(places) != 1:
            return False
        ((own, tokens_first),) = places
        each.weight, each.bias = each.weight[:, own].astype("d"), each.bias[own]
        each.heads, each.tokens_first = heads.shape[1::2], bool(tokens_first)
    return True
