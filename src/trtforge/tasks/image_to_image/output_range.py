"""Whether a model's outputs lie between the values that were assumed for black and white."""

from collections.abc import Callable, Iterable

import numpy as np

from trtforge.core.errors import TrtforgeError
from trtforge.core.tensors import Array

USUAL = ((0, 1), (-1, 1), (0, 255))
MARGIN = 0.1
"""Models overshoot black and white by up to this share of the range."""
MANY, MOST = 0.1, 0.9
"""Shares of all values."""


def check_range(
    outputs: Iterable[Array], black: Array, white: Array, note: Callable[[str], None]
) -> None:
    """Refuse the assumed range if it would ruin the images, or if a usual one fits them better."""
    figures = np.array(
        [(each.min(), each.max(), _outside(each, black, white).mean()) for each in outputs]
    )
    low, high, clipped = figures[:, 0].min(), figures[:, 1].max(), figures[:, 2].mean()
    width, assumed = (white - black).min(), f"{black.min():.3g} to {white.max():.3g}"
    better = [
        [start, end]
        for start, end in USUAL
        if not _outside(np.array([low, high]), start, end).any()
        and 2 * (high - low) > end - start
        and (clipped > MANY or end - start < (1 - MARGIN) * width)
    ]
    if better or clipped > MOST:
        raise TrtforgeError(
            f"the model's input runs from {assumed}, and its output from {low:.3g} to {high:.3g}, "
            "so it is not clear which values are black and white.",
            f"Set those, such as `postprocess: {{output_range: {(better or [[0, 255]])[0]}}}`, "
            "and check `preprocess`.",
        )
    note(f"No `postprocess.output_range` is given, so black to white was taken to be {assumed}.")
    if clipped > MANY:
        note(f"{clipped:.0%} of the output's values lie well outside that range, and are clipped.")


def _outside(values: Array, black: Array | int, white: Array | int) -> Array:
    margin = MARGIN * (white - black)
    return (values < black - margin) | (values > white + margin)
