"""The shapes that an engine is built for."""

from collections.abc import Mapping

from trtforge.core.batching import Interface, Part
from trtforge.core.tensors import Shape

Bounds = tuple[Shape, Shape, Shape]
"""A tensor's min, opt and max shape."""
Shapes = Mapping[str, Bounds]


def shapes_for(interface: Interface, least: int, most: int) -> dict[str, Bounds]:
    """Those of the model's inputs, over a range of batch sizes."""
    return {
        name: (
            port.batched(port.min_shape, least),
            port.batched(port.shape, most),
            port.batched(port.max_shape, most),
        )
        for name, port in interface.inputs.items()
    }


def part_shapes(interface: Interface, part: Part, least: int, most: int) -> dict[str, Bounds]:
    """Those of the model's inputs, and of the tensors that one engine takes from other parts."""
    shapes = shapes_for(interface, least, most)
    for name, crossing in part.crossings.items():
        low, usual, high = (
            tuple(size + batch * more for size, more in zip(fixed, each, strict=True))
            for fixed, each, batch in zip(
                crossing.fixed, crossing.per_sample, (least, most, most), strict=True
            )
        )
        shapes[name] = low, usual, high
    return shapes


def open_dims(*profiles: Shapes) -> dict[str, list[int | None]]:
    """Each size, or None where it varies."""
    seen = {name: [shape for each in profiles for shape in each[name]] for name in profiles[0]}
    return {
        name: [sizes[0] if len({*sizes}) == 1 else None for sizes in zip(*shapes, strict=True)]
        for name, shapes in seen.items()
    }
