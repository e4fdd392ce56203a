"""Sizes at which a model does not run, and the nearest at which it does."""

import functools
from collections.abc import Callable, Mapping

import numpy as np

from trtforge.compiler.graph.blockers import axis_keys
from trtforge.core.errors import GraphError, RunError, TrtforgeError
from trtforge.core.tensors import Array, Arrays
from trtforge.ingest.datasets.reader import Context

FARTHEST = 128
LARGEST = 2**16
MULTIPLES = (2, 4, 8, 16, 32, 64, 128, 7, 14, 28, 56, 224, 3, 5)


def check_sizes(
    context: Context, sample: Arrays, batch_axes: Mapping[str, int | None], at: str
) -> None:
    """Run one sample at the `min`, `opt` or `max` of `shapes`, and refuse sizes that fail."""
    keys = axis_keys(context.inputs)
    asked = {key: getattr(span, at) for key, span in context.settings.shapes.items()}
    errors = []

    @functools.cache
    def runs(*sizes: int) -> bool:
        feed = dict(sample)
        for key, size in zip(asked, sizes, strict=True):
            for name, axis in keys[key]:
                feed[name] = _resized(feed[name], axis, size)
        for name, batch_axis in batch_axes.items():
            dims = context.inputs[name].dims
            if dims and batch_axis is not None and isinstance(fixed := dims[batch_axis], int):
                feed[name] = _resized(feed[name], batch_axis, fixed)
        try:
            context.open_session()(feed)
        except RunError as error:
            errors.append(error.cause)
            return False
        return True

    wanted = list(asked.values())
    try:
        if runs(*wanted):
            return
    except GraphError:  # A later stage says why the graph does not load.
        return
    rounded = [[-(-max(size, 1) // step) * step for size in wanted] for step in MULTIPLES]
    scaled = ([max(1, int(size * by)) for size in wanted] for by in (2, 4, 8, 16, 0.5, 0.25, 0.125))
    usual = [span.opt for span in context.settings.shapes.values()]
    good = next(
        (each for each in (*rounded, *scaled, usual) if max(each) <= LARGEST and runs(*each)), None
    )
    if good is None:  # The size is not the cause, and a later stage says what is.
        return
    lines = []
    for number, (key, size) in enumerate(asked.items()):

        def is_valid(other: int, number: int = number) -> bool:
            return runs(*good[:number], other, *good[number + 1 :])

        if not is_valid(size):
            near = " or ".join(map(str, _nearest(size, good[number], is_valid)))
            lines.append(f'shapes: the model does not run with "{key}" at {size}. Use {near}.')
    together = ", ".join(f"{key}: {size}" for key, size in zip(asked, good, strict=True))
    lines = lines or [f"shapes: the model does not run at these sizes. It does at {together}."]
    raise TrtforgeError(*lines, errors[0])


def _nearest(size: int, good: int, is_valid: Callable[[int], bool]) -> list[int]:
    """The first valid size on each side, or else the edge of those between it and `good`."""
    sides = range(size - 1, max(0, size - FARTHEST - 1), -1), range(size + 1, size + FARTHEST + 1)
    if found := [n for side in sides if (n := next(filter(is_valid, side), None))]:
        return found
    while abs(good - size) > 1:
        middle = (good + size) // 2
        size, good = (size, middle) if is_valid(middle) else (middle, good)
    return [good]


def _resized(array: Array, axis: int, size: int) -> Array:
    if not array.shape[axis]:
        return np.zeros((*array.shape[:axis], size, *array.shape[axis + 1 :]), array.dtype)
    return array.take(np.arange(size), axis, mode="wrap")
