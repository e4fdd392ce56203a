"""Finding the group norms whose kernel is wrong now and then on a busy GPU, and respelling them.

TensorRT-RTX 1.6 shares a large image among several blocks, which exchange their sums through a
buffer. Where a batch takes several rounds, a fast block overwrites sums that a slow one has yet to
read. The kernel has a second buffer against that, but changes to it only within one image.

An engine's file has the source of its kernels, which shows where TensorRT chose this one.
"""

import math
import re
from collections.abc import Collection, Mapping
from functools import partial
from typing import NamedTuple

from onnx import ModelProto, NodeProto

from trtforge.compiler.graph import edit, files, norm_spellings, spellings
from trtforge.compiler.graph.editor import edited
from trtforge.compiler.graph.expansions.registry import Expansion
from trtforge.compiler.graph.walk import attribute, graphs
from trtforge.core.tensors import Shape

NORMS = ("GroupNormalization", "InstanceNormalization")
CALL = re.compile(
    rb"tile_norm_non_contiguous<\w+,(?:\w+|\w+<[\w,]+>),__myln_(?P<type>\w+),[^\n]*"
    rb"__MAX_PIXELS_PER_CHUNK__,(?P<group_size>\d+),[^\n(]*"
    rb"\(\w+,\w+,\w+,(?P<batch>\w+),(?P<channels>\d+),1\*(?P<sides>[\d*]+),"
)
# An engine runs on any card, so these are each a third of the shared memory of a GeForce's block.
MOST_BLOCK_BYTES = 2**15
MOST_GAIN_BYTES = 2**15
CACHE_LINE = 128


class NormKernel(NamedTuple):
    """The channels-last kernel of a group norm, for images of one size."""

    image: Shape
    """The channels, and then the sides."""
    groups: int
    item_bytes: int

    @property
    def shares_an_image(self) -> bool:
        """A block takes whole groups and whole cache lines, and as many pixels as it can hold."""
        pixel_bytes = self.image[0] * self.item_bytes
        taken = math.lcm(pixel_bytes // self.groups, CACHE_LINE)
        taken = pixel_bytes if pixel_bytes % taken else taken
        return taken * math.prod(self.image[1:]) > MOST_BLOCK_BYTES

    def holds_gains_for(self, batch: int) -> bool:
        """Each block loads every gain and shift, and the builder does not check that they fit."""
        return 2 * batch * self.image[0] * self.item_bytes <= MOST_GAIN_BYTES


def racing_kernels(engine: bytes) -> set[NormKernel]:
    """Return the kernels of a serialized engine that can race on some card."""
    found = set()
    for call in (call for call in CALL.finditer(engine) if call["batch"] != b"1"):
        channels, sides = int(call["channels"]), map(int, call["sides"].split(b"*"))
        item_bytes = 4 if call["type"] == b"float" else 2
        found.add(NormKernel((channels, *sides), channels // int(call["group_size"]), item_bytes))
    return {kernel for kernel in found if kernel.shares_an_image}


def without_kernels(
    model: ModelProto, kernels: Collection[NormKernel], dims: Mapping[str, list[int | None]]
) -> tuple[ModelProto, list[str]]:
    """Respell each norm that may have one of these kernels. Return the graph, and their names.

    `dims` has the sizes of the engine's inputs, with None for those that vary.
    """
    sized = files.skeleton(model)[0]
    edit.size_inputs(sized, dims)
    shapes = {
        name: tuple(dim.dim_value for dim in value.type.tensor_type.shape.dim)
        for name, value in edit.inferred(sized).items()
    }
    ways = {}
    for graph in graphs(model.graph):
        reshaped = {n.output[0]: n.input[0] for n in graph.node if n.op_type == "Reshape"}
        for norm in (node for node in graph.node if node.op_type in NORMS):
            source = shapes.get(reshaped.get(norm.input[0], norm.input[0]), ())
            if found := _spellings(norm, source[1:], shapes, kernels):
                ways[norm.name] = found
    new = spellings.respelled(edited(model, opset=norm_spellings.GAINS_BY_CHANNEL), ways)
    return (new, list(ways)) if new else (model, [])


def _spellings(
    norm: NodeProto, source: Shape, shapes: Mapping[str, Shape], kernels: Collection[NormKernel]
) -> list[Expansion]:
    """Return those that the known sizes allow, the fastest first. A size that is not known is 0.

    PyTorch exports a group norm as an instance norm of reshaped images. `source` is their size.
    """
    batch, *sample = shapes.get(norm.input[0]) or (0, 0)
    (gains,) = shapes.get(norm.input[1]) or (0,)
    groups = attribute(norm, "num_groups", gains)
    alike = [kernel for kernel in kernels if groups in (kernel.groups, 0)]
    if alike and not (gains and all(sample)):
        return [spellings.group_norm_spelled_out]
    fitting = [
        kernel
        for kernel in alike
        if math.prod(kernel.image) == math.prod(sample) and gains in (groups, kernel.image[0])
    ]
    if not fitting:
        return []
    # Where several fit, any gives the right values, and the one with the norm's own images is fast.
    own = [kernel for kernel in fitting if kernel.image in (source, tuple(sample))]
    kernel = min(own or fitting)
    columns = partial(norm_spellings.from_columns, image=kernel.image, groups=groups)
    one_image = partial(norm_spellings.as_one_image, batch=batch, image=kernel.image, groups=groups)
    return [one_image, columns] if own and batch and kernel.holds_gains_for(batch) else [columns]
