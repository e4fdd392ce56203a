"""Where a model makes tokens of an image, works on each token alone, and makes an image again."""

from collections.abc import Iterable
from typing import NamedTuple

import networkx as nx

from trtforge.compiler.graph.observed_editor import ELEMENTWISE, ObservedEditor
from trtforge.compiler.graph.values import Node, Value, attribute

LAYERS = ("LayerNormalization", "MatMul")
TO_HEADS = [0, 2, 1, 3]


class Layout(NamedTuple):
    """How a tensor holds an image. Its pixels may lie along one axis or two."""

    height: int
    width: int
    channels_last: bool

    def channels(self, sizes: list[int]) -> int:
        """Return the channels of a tensor with these fixed sizes, or 0 if it is no such image."""
        pixels = sizes[1:-1] if self.channels_last else sizes[2:]
        if pixels not in ([self.height, self.width], [self.height * self.width]):
            return 0
        return sizes[-1] if self.channels_last else sizes[1]


class Region:
    """The nodes behind some images that have a form on images, and their tensors' layouts."""

    def __init__(self, op: ObservedEditor, ends: Iterable[Node]) -> None:
        self.op, self.ends, self.nodes = op, list(ends), list[Node]()
        self.layouts: dict[Value, Layout] = {}
        for image in (end.outputs[0] for end in self.ends):
            height, width = op.fixed_sizes(image)[2:]
            self.layouts[image] = Layout(height, width, channels_last=False)
        for node in reversed(op.graph):
            wanted = {self.layouts.get(y) for y in node.outputs}
            is_output = any(y.is_graph_output() for y in node.outputs)
            if len(wanted) > 1 or not (layout := wanted.pop()) or is_output:
                continue
            before = _layout_before(op, node, layout)
            if before and all(self.layouts.get(x, before) == before for x in data_of(node)):
                self.layouts |= dict.fromkeys(data_of(node), before)
                self.nodes.insert(0, node)

    def is_image(self, x: Value) -> bool:
        """Return whether a tensor is in the form that a convolution takes."""
        return not self.layouts[x].channels_last and len(self.op.shapes[x]) == 4

    def from_images(self) -> set[Value]:
        """Return the tensors that come from an image through a matmul or a LayerNorm."""
        reached, worked = set(filter(self.is_image, self.layouts)), set[Value]()
        for node in self.nodes:
            if reached.intersection(data_of(node)):
                reached.update(node.outputs)
                if node.op_type in LAYERS or worked.intersection(data_of(node)):
                    worked.update(node.outputs)
        return worked

    def widen(self, *operators: str) -> None:
        """Take in the layers of these kinds that read the region and lead to no image."""
        inside = set(self.nodes)
        made = {y for node in inside for y in node.outputs}
        for node in self.op.nodes(*operators):
            data, y = data_of(node), node.outputs[0]
            if node in inside or len(data) != 1 or y.is_graph_output():
                continue
            if (x := data[0]) not in made:
                continue
            if _layout_before(self.op, node, self.layouts[x]) == self.layouts[x]:
                self.layouts[y] = self.layouts[x]
                inside.add(node)
                made.add(y)
        self.nodes = [node for node in self.op.nodes() if node in inside]

    def head_cuts(self) -> list[Node]:
        """Return the Transposes that cut the region's tokens into attention's heads."""
        made = {y for node in self.nodes for y in node.outputs if len(self.op.shapes[y]) == 3}
        return [
            node
            for node in self.op.nodes("Transpose")
            if attribute(node, "perm") == TO_HEADS
            if (cut := self.op.source(node.inputs[0], "Reshape")) and cut.inputs[0] in made
            if self.op.shapes[cut.inputs[0]][:2] == self.op.shapes[node.inputs[0]][:2]
            if all(self.op.fixed_sizes(node.inputs[0])[2:] or [0])
        ]


def regions(op: ObservedEditor) -> list[Region]:
    """Return each connected region that has a matmul or a LayerNorm between two images."""
    ends = [node for node in op.nodes("Reshape", "Transpose") if _makes_image(op, node)]
    if not ends:
        return []
    whole = Region(op, ends)
    worked = whole.from_images()
    ends = [end for end in ends if end.outputs[0] in worked]
    links = nx.Graph((x, y) for node in whole.nodes for x in data_of(node) for y in node.outputs)
    groups = (
        [end for end in ends if end.outputs[0] in own] for own in nx.connected_components(links)
    )
    return [Region(op, group) for group in groups if group]


def is_transformer(region: Region) -> bool:
    """Return whether it has attention over all its tokens, and makes an image only at its end."""
    wider = Region(region.op, region.ends)
    wider.widen(*LAYERS, "Add")
    return len(region.ends) == 1 and bool(wider.head_cuts())


def _makes_image(op: ObservedEditor, node: Node) -> bool:
    sizes = op.fixed_sizes(y := node.outputs[0])
    if len(sizes) != 4 or not all(sizes[1:]) or not op.is_float(y):
        return False
    if node.op_type == "Transpose":
        return attribute(node, "perm") == [0, 3, 1, 2]
    turn = op.source(node.inputs[0], "Transpose")
    return bool(turn and attribute(turn, "perm") == [0, 2, 1])


def data_of(node: Node) -> list[Value]:
    """Return the inputs of a node that are images or tokens."""
    inputs = node.inputs if node.op_type in ELEMENTWISE else node.inputs[:1]
    return [x for x in inputs if x and not x.is_initializer()]


def _layout_before(op: ObservedEditor, node: Node, layout: Layout) -> Layout | None:
    """Return the layout of a node's inputs, if it has a form on images."""
    data, sizes = data_of(node), op.fixed_sizes(node.outputs[0])
    channels, last = layout.channels(sizes), layout.channels_last
    if not (data and channels and all(map(op.is_float, [*data, *node.outputs]))):
        return None
    weights = [x for x in node.inputs if x and x not in data]
    if node.op_type == "Transpose":
        turn = [0, 2, 1] if len(sizes) == 3 else [0, 2, 3, 1] if last else [0, 3, 1, 2]
        layout, fits = layout._replace(channels_last=not last), attribute(node, "perm") == turn
    elif node.op_type == "Reshape":
        fits = layout.channels(op.fixed_sizes(data[0])) == channels
    elif node.op_type == "Split":
        fits = last and attribute(node, "axis", 0) in (-1, len(sizes) - 1)
    elif node.op_type in LAYERS:
        fits = last and op.by_row(node) and all(map(op.weight_shape, weights))
        fits &= node.op_type == "MatMul" or {*map(op.weight_shape, weights)} == {(channels,)}
    else:
        by_channel = [(), (1,), (channels,)] if last else [(), (1,)]
        fits = node.op_type in ELEMENTWISE and (last or len(sizes) == 3)
        fits &= all(op.weight_shape(x) in by_channel for x in weights)
        fits &= all(op.fixed_sizes(x)[1:] == sizes[1:] for x in data)
    return layout if fits and all(layout.channels(op.fixed_sizes(x)) for x in data) else None
