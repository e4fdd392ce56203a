"""Transformer layers that lie between convolutions, in the layout that needs fewest copies.

TensorRT copies a tensor at each change between an image and its tokens, and cuts a LayerNorm that
is next to such a change into two kernels, with an fp32 tensor between them.
"""

import numpy as np

from trtforge.compiler.graph.observed_editor import ELEMENTWISE, ObservedEditor
from trtforge.compiler.graph.values import Node, Value, made_by
from trtforge.compiler.rewrites import rewrite
from trtforge.compiler.rewrites.convolutions import pointwise_convolutions
from trtforge.compiler.rewrites.layouts import normalised
from trtforge.compiler.rewrites.token_regions import (
    LAYERS,
    Layout,
    Region,
    data_of,
    is_transformer,
    regions,
)


@rewrite("pixels", order=48)
def tokens_as_pixels(op: ObservedEditor) -> None:
    """Where a model goes to and fro between an image and its tokens, keep the image."""
    ends = [end for each in regions(op) if not is_transformer(each) for end in each.ends]
    if not (ends := [end for end in ends if op.wants(end)]):
        return
    region, images = Region(op, ends), dict[Value, Value]()
    region.widen("LayerNormalization")  # One that only attention reads is one kernel on an image.
    layouts = region.layouts
    for node in region.nodes:
        for x in data_of(node):
            images[x] = images.get(x) or _to_image(op, x, layouts[x])
        images |= zip(node.outputs, _on_images(op, node, images), strict=True)
        # Those that nothing reads any longer are dropped.
        op.replace(node, *(_from_image(op, images[y], y, layouts[y]) for y in node.outputs))
    op.commit()
    for node in op.nodes("Identity"):  # Or they would hide an image from later rewrites.
        op.redirect(node.outputs[0], node.inputs[0])


def _on_images(op: ObservedEditor, node: Node, images: dict[Value, Value]) -> list[Value]:
    def by_channel(value: Value) -> Value:
        return np.asarray(op.weight(value)).reshape(-1, 1, 1) if op.weight_shape(value) else value

    if node.op_type in ELEMENTWISE:
        return [op.like(node, *(images.get(x) or by_channel(x) for x in node.inputs))]
    x, *others = images[node.inputs[0]], *node.inputs[1:]
    if node.op_type == "Split":
        parts = op.like(node, x, *others, axis=1, outputs=len(node.outputs))
        return list(parts) if len(node.outputs) > 1 else [parts]
    if node.op_type == "MatMul":
        return [op.Conv(x, np.asarray(op.weight(others[0])).T[..., None, None], name=node.name)]
    if node.op_type == "LayerNormalization":
        return [normalised(op, node, x, *map(by_channel, filter(None, others)))]
    return [x]


def _to_image(op: ObservedEditor, x: Value, layout: Layout) -> Value:
    sizes, sides = op.fixed_sizes(x), [layout.height, layout.width]
    channels = [layout.channels(sizes)]
    if len(sizes) == 3:
        x = op.Reshape(x, [0, *(sides + channels if layout.channels_last else channels + sides)])
    return op.Transpose(x, perm=[0, 3, 1, 2]) if layout.channels_last else x


def _from_image(op: ObservedEditor, image: Value, like: Value, layout: Layout) -> Value:
    sizes = op.fixed_sizes(like)
    x = op.Transpose(image, perm=[0, 2, 3, 1]) if layout.channels_last else image
    return op.Reshape(x, [0, *sizes[1:]]) if len(sizes) == 3 else x


@rewrite("sequence", order=215)
def tokens_first(op: ObservedEditor) -> None:
    """In a transformer between two images, put the tokens' axis before the batch's throughout.

    TensorRT's attention works in that order, and would otherwise turn the tokens for each layer.
    """
    for region in regions(op):
        if is_transformer(region) and op.wants(region.ends[0]):
            region.widen(*LAYERS, "Add")
            _turn(op, region)


def _turn(op: ObservedEditor, region: Region) -> None:
    twins = dict[Value, Value]()
    for node in region.nodes:
        for x in data_of(node):
            twins[x] = twins.get(x) or _to_sequence(op, x, region.layouts[x])
        if node.op_type in ("Reshape", "Transpose"):
            twins[node.outputs[0]] = twins[node.inputs[0]]
        else:
            inputs, count = (twins.get(x, x) for x in node.inputs), len(node.outputs)
            axis = {"axis": -1} if node.op_type in ("LayerNormalization", "Split") else {}
            parts = op.like(node, *inputs, outputs=count, **axis)
            twins |= zip(node.outputs, parts if count > 1 else [parts], strict=True)
        op.replace(
            node, *(_from_sequence(op, twins[y], y, region.layouts[y]) for y in node.outputs)
        )
    for node in region.head_cuts():
        tokens, heads = (
            made_by(node.inputs[0], "Reshape").inputs[0],
            op.fixed_sizes(node.inputs[0])[2:],
        )
        if region.layouts[tokens].channels_last:
            cut = op.Reshape(twins[tokens], [0, 0, *heads])
            op.replace(node, op.Transpose(cut, perm=[1, 2, 0, 3]))


def _to_sequence(op: ObservedEditor, x: Value, layout: Layout) -> Value:
    """Stage a tensor as [tokens, batch, channels]. A 1 x 1 convolution before it is done there."""
    convolution = op.source(x, "Conv")
    matrices = pointwise_convolutions(op) if convolution else {}
    if convolution and convolution in matrices and op.is_read_once(x) and not layout.channels_last:
        tokens = _turned(op, convolution.inputs[0], layout, matrices[convolution].shape[1])
        product = op.MatMul(tokens, matrices[convolution].T, name=convolution.name)
        return op.plus(product, *convolution.inputs[2:])
    return _turned(op, x, layout, layout.channels(op.fixed_sizes(x)))


def _turned(op: ObservedEditor, x: Value, layout: Layout, channels: int) -> Value:
    y = op.Transpose(x, perm=_order(len(op.shapes[x]), layout))
    return (
        op.Reshape(y, [layout.height * layout.width, -1, channels]) if len(op.shapes[x]) == 4 else y
    )


def _from_sequence(op: ObservedEditor, tokens: Value, like: Value, layout: Layout) -> Value:
    sizes = op.fixed_sizes(like)
    if len(sizes) == 4:
        tokens = op.Reshape(tokens, [layout.height, layout.width, -1, layout.channels(sizes)])
    return op.Transpose(tokens, perm=np.argsort(_order(len(sizes), layout)).tolist())


def _order(rank: int, layout: Layout) -> list[int]:
    """Return a tensor's axes with those of its pixels first, then the batch, then the channels."""
    if layout.channels_last:
        return [*range(1, rank - 1), 0, rank - 1]
    return [*range(2, rank), 0, 1]
