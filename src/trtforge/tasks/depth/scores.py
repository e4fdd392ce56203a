"""`abs_rel` and `delta1` of one depth map."""

from typing import Literal

import numpy as np

from trtforge.core.tensors import Array

DepthType = Literal["metric", "relative", "inverse"]
"""Depth in the labels' own terms; depth up to a scale and a shift; or its inverse up to those."""
DELTA = 1.25
LEAST_SHARE = 0.25
"""A reference's value near zero, such as the sky's inverse depth, counts as this share of their
mean. Its rounding would otherwise be a huge relative error."""
TINY = 1e-30


def against_label(answer: Array, label: Array, kind: DepthType) -> Array:
    """Both scores where the label has a depth, and the `abs_rel` of the label's own median."""
    ours, truth = (each[label > 0].astype(np.float64) for each in (answer, label))
    if kind == "relative":
        ours = _fitted(ours, truth)
    elif kind == "inverse":  # No pixel lies beyond the label's farthest.
        ours = 1 / np.maximum(_fitted(ours, 1 / truth), 1 / truth.max())
    is_near = (ours < DELTA * truth) & (truth < DELTA * ours)
    errors = (abs(each - truth) / truth for each in (ours, np.median(truth)))
    return np.array([next(errors).mean(), is_near.mean(), next(errors).mean()])


def against_reference(answer: Array, reference: Array) -> Array:
    """The same with the reference's answer as the label. Nothing is fitted, so a scale counts."""
    errors = relative_errors(answer, reference)
    return np.array([errors.mean(dtype=float), np.mean(errors < DELTA - 1), 0])


def relative_errors(answer: Array, reference: Array) -> Array:
    """Each pixel's error over the reference's value."""
    sizes = abs(reference)
    return abs(answer - reference) / np.maximum(sizes, LEAST_SHARE * sizes.mean() + TINY)


def _fitted(values: Array, wanted: Array) -> Array:
    """With the least-squares scale and shift. A negative scale would hide near for far."""
    centred = values - values.mean()
    scale = max(0, centred @ wanted / max(centred @ centred, TINY))
    return scale * centred + wanted.mean()
