"""Group norms whose kernel is wrong now and then on a busy GPU, and which are spelled out.

TensorRT-RTX 1.6 shares a large image among several blocks, which exchange their sums through a
buffer. Where a batch takes several rounds, a fast block overwrites sums that a slow one has yet to
read. The kernel has a second buffer against that, but changes to it only within one image.

Whether a norm is at risk depends on an engine's shapes, so this is decided as it is built.
"""

import math
from pathlib import Path

from onnx import ModelProto

from trtforge.compiler.graph import edit, files
from trtforge.compiler.graph.walk import graphs, producers
from trtforge.compiler.precision.group_norms import group_norms, spelled_out
from trtforge.runtime.tensorrt.profiles import Shapes

# One block takes an image of this many pixels, so nothing is exchanged.
MOST_PIXELS = 1024
# The smallest card holds this many values in one round.
MOST_VALUES = 2**18


def without_racing_norms(file: Path, shapes: Shapes, scratch: Path) -> tuple[Path, list[str]]:
    """Return the file of a graph that is safe at these shapes, and the norms spelled out in it."""
    if not (names := racing_norms(files.load(file, weights=False), shapes)):
        return file, []
    return files.save(spelled_out(files.load(file), names)[0], scratch), names


def racing_norms(model: ModelProto, shapes: Shapes) -> list[str]:
    """Return the group norms that are at risk at the largest shapes, or whose sizes are unknown."""
    images = {}
    for graph in graphs(model.graph):
        made_by = producers(graph)
        for norm in group_norms(graph):
            is_reshaped = norm.op_type == "InstanceNormalization"
            images[norm.name] = (made_by[norm.input[0]] if is_reshaped else norm).input[0]
    if not images:
        return []
    largest = files.skeleton(model)[0]
    edit.forget_shapes(largest)
    for value in largest.graph.input:
        if value.name in shapes:
            edit.set_dims(value, shapes[value.name][2])
    sizes = {
        name: [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for name, value in edit.inferred(largest).items()
    }
    return [name for name, image in images.items() if not _is_safe(sizes.get(image, []))]


def _is_safe(shape: list[int]) -> bool:
    """A size that is not known is 0."""
    is_one_block = len(shape) > 2 and 0 < math.prod(shape[2:]) <= MOST_PIXELS
    return shape[:1] == [1] or is_one_block or (bool(shape) and 0 < math.prod(shape) <= MOST_VALUES)
