"""SSIM and PSNR of two images of uint8, as `[height, width, channels]`."""

import math

import numpy as np

from trtforge.core.tensors import Array

PEAK = 255
WINDOW = 7
MEAN_TERM, VARIANCE_TERM = (0.01 * PEAK) ** 2, (0.03 * PEAK) ** 2
BEST_PSNR = 50
"""Beyond this, two images differ by less than a grey level, which is rounding."""


def ssim(ours: Array, theirs: Array) -> float:
    """As scikit-image gives it by default: the mean over all windows of 7 x 7, in each channel."""
    if np.array_equal(ours, theirs):
        return 1.0
    return float(np.mean([_ssim(ours[..., n], theirs[..., n]) for n in range(ours.shape[2])]))


def squared_error(ours: Array, theirs: Array) -> float:
    """The mean, in grey levels."""
    return float(np.square(ours.astype(np.int32) - theirs).mean())


def variance(image: Array) -> float:
    """The squared error of the image's own mean colour."""
    return float(np.mean([image[..., n].var() for n in range(image.shape[2])]))


def psnr(error: float) -> float:
    """In decibels, from the mean squared error."""
    return min(BEST_PSNR, 10 * math.log10(PEAK**2 / error)) if error else BEST_PSNR


def _ssim(ours: Array, theirs: Array) -> float:
    x, y, side = ours.astype(np.int32), theirs.astype(np.int32), min(WINDOW, *ours.shape)
    count = side**2
    sum_x, sum_y, squares, products = (_sums(each, side) for each in (x, y, x * x + y * y, x * y))
    both, either = 2 * sum_x * sum_y, sum_x**2 + sum_y**2  # These sums are exact in int32.
    pairs = count * max(1, count - 1)
    means = (both / count**2 + MEAN_TERM) / (either / count**2 + MEAN_TERM)
    covariance, variances = (
        (2 * count * products - both) / pairs,
        (count * squares - either) / pairs,
    )
    return float(np.mean(means * (covariance + VARIANCE_TERM) / (variances + VARIANCE_TERM)))


def _sums(values: Array, side: int) -> Array:
    """The sum in each square window."""
    for _ in range(2):
        last = len(values) - side + 1
        values = np.transpose(sum(values[start : start + last] for start in range(side)))
    return values
