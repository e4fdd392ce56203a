"""Where the inputs that trtforge makes of an item part from those of the model's library."""

import numpy as np

from trtforge.core.records.preprocessing import MASK, Preprocessing
from trtforge.core.tensors import Array, Arrays, relative_error
from trtforge.ingest.libraries.answers import Difference, shown
from trtforge.ingest.trial_images import MEAN_GAP, unmasked_pixels

MEAN_SHIFT = MEAN_GAP / 2
"""In grey levels. Rounding goes up as often as down."""
AUDIO_ERROR = 1e-3


def image_difference(ours: Arrays, theirs: Arrays, level: float) -> Difference | None:
    """Compare the pixels. `level` is the size of one grey level in them."""
    (mine,), other = ours.values(), theirs.get("pixel_values", theirs.get("input"))
    assert other is not None
    if "pixel_mask" in theirs and mine.shape != other.shape:
        other = unmasked_pixels(theirs)
    if mine.shape != other.shape:
        return _of_shape("resize", mine, other)
    a, b = (each[0].reshape(each.shape[1], -1) / level for each in (mine, other))
    gap = np.abs(a - b).mean()
    if gap <= MEAN_GAP and np.abs((a - b).mean(1)).max() <= MEAN_SHIFT:
        return None
    step = "resize"
    if _unexplained(a, b) <= MEAN_GAP:
        step = "normalisation"
    elif _unexplained(a[::-1], b) <= MEAN_GAP:
        step = "the order of the colours"
    at = np.unravel_index(np.abs(mine - other).argmax(), mine.shape)
    return Difference(
        step,
        f"{gap:.2f} grey levels off on average, and {mine[at]:.4g} at {list(map(int, at))}",
        f"{other[at]:.4g} there",
    )


def text_difference(ours: Arrays, theirs: Arrays, most: int) -> Difference | None:
    """Compare the tokens that each side's mask leaves. trtforge takes at most `most`."""
    for name in (name for name in ours if name in theirs and name != MASK):
        mine, other = _unmasked(ours, name), _unmasked(theirs, name)
        if MASK not in ours:  # Its padding cannot be told from the text, so the answers decide.
            mine = mine[: len(other)]
        if np.array_equal(mine, other):
            continue
        shared = min(len(mine), len(other))
        at = next(iter(np.flatnonzero(mine[:shared] != other[:shared])), shared)
        step = "tokenisation"
        if len(mine) > len(other) and other.tolist() in (
            mine[:shared].tolist(),
            mine[-shared:].tolist(),
        ):
            step = "padding"
        elif most == len(mine) < len(other) or (len(mine) > len(other) and at >= shared - 1):
            step = "truncation"
        ours_shown, theirs_shown = (
            f"{len(e)} tokens, with {name} {e[at:][:5].tolist()} from {at}" for e in (mine, other)
        )
        return Difference(step, ours_shown, theirs_shown)
    return None


def audio_difference(
    ours: Arrays, theirs: Arrays, preprocessing: Preprocessing
) -> Difference | None:
    """Compare the samples or the features, as far as the library's reach."""
    name, mask = preprocessing.inputs[0], preprocessing.mask
    mine, other = ours[name][0], theirs[name][0]
    if mask:
        mine = mine[ours[mask][0] > 0]
    if mask and MASK in theirs and len(theirs[MASK][0]) == len(other):
        other = other[theirs[MASK][0] > 0]
    if mine.shape != other.shape:
        return _of_shape("truncation" if len(mine) < len(other) else "padding", mine, other)
    if relative_error(mine, other) <= AUDIO_ERROR:
        return None
    return Difference("normalisation" if mine.ndim == 1 else "features", shown(mine), shown(other))


def _of_shape(step: str, ours: Array, theirs: Array) -> Difference:
    shapes = f"shape {list(ours.shape)}", f"shape {list(theirs.shape)}"
    return Difference(step, *shapes, is_of_shape=True)


def _unmasked(arrays: Arrays, name: str) -> Array:
    return arrays[name][0][arrays[MASK][0] > 0] if MASK in arrays else arrays[name][0]


def _unexplained(ours: Array, theirs: Array) -> float:
    """The mean gap that is left once each channel has the library's mean and deviation."""
    a, b = (each - each.mean(1, keepdims=True) for each in (ours, theirs))
    gain = b.std(1, keepdims=True) / np.maximum(a.std(1, keepdims=True), 1e-9)
    return float(np.abs(a * gain - b).mean())
