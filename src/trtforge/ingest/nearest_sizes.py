"""The nearest sizes at which a model runs, for one that fails at those under `shapes`."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from trtforge.core.tensors import Array

FARTHEST = 128
LARGEST = 2**16
MULTIPLES = (2, 4, 8, 16, 32, 64, 128, 7, 14, 28, 56, 224, 3, 5)


def advice_on_sizes(
    asked: Mapping[str, int], runs: Callable[..., bool], *likely: Sequence[int]
) -> list[str]:
    """Return a line for each size that is at fault, or none if no other size runs either.

    `runs` takes a size for each key of `asked`. `likely` are further sizes to try.
    """
    wanted = list(asked.values())
    rounded = [[-(-max(size, 1) // step) * step for size in wanted] for step in MULTIPLES]
    # Sizes that are far apart, such as a clip's frames and its width, could fill the memory.
    equal = ([max(sizes)] * len(sizes) for sizes in rounded if max(wanted) <= 2 * min(wanted))
    tried = (*rounded, *equal, *likely)
    good = next((each for each in tried if max(each) <= LARGEST and runs(*each)), None)
    if good is None:
        return []
    lines = []
    for number, (key, size) in enumerate(asked.items()):

        def is_valid(other: int, number: int = number) -> bool:
            return runs(*good[:number], other, *good[number + 1 :])

        if not is_valid(size):
            near = " or ".join(map(str, _nearest(size, good[number], is_valid)))
            lines.append(f'shapes: the model does not run with "{key}" at {size}. Use {near}.')
    together = ", ".join(f"{key}: {size}" for key, size in zip(asked, good, strict=True))
    if not lines:
        return [f"shapes: the model does not run at these sizes. It does at {together}."]
    # Sizes that each run may not do so together, as where a model needs a square.
    return [*lines, f"It runs at {together}."] if len(asked) > 1 else lines


def _nearest(size: int, good: int, is_valid: Callable[[int], bool]) -> list[int]:
    """The first valid size on each side, or else the edge of those between it and `good`."""
    sides = range(size - 1, max(0, size - FARTHEST - 1), -1), range(size + 1, size + FARTHEST + 1)
    if found := [n for side in sides if (n := next(filter(is_valid, side), None))]:
        return found
    while abs(good - size) > 1:
        middle = (good + size) // 2
        size, good = (size, middle) if is_valid(middle) else (middle, good)
    return [good]


def resized(array: Array, axis: int, size: int) -> Array:
    """Return an array that is cut or repeated to this size along one axis."""
    if not array.shape[axis]:
        return np.zeros((*array.shape[:axis], size, *array.shape[axis + 1 :]), array.dtype)
    return array.take(np.arange(size), axis, mode="wrap")
