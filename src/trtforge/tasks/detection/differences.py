"""Which of an image's boxes an engine lost, added, moved or relabelled, for the report."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from trtforge.core.tensors import Array
from trtforge.tasks.detection.pairs import LEAST_MOVE, SURE
from trtforge.tasks.modalities.drawing import CHANGE_COLOURS, Difference, draw_box, faded

# The least overlap (IoU) at which two boxes are one object, if their classes are alike or not.
SAME_CLASS_OVERLAP, OTHER_CLASS_OVERLAP = 0.1, 0.5
NEAR_BEST = 0.9  # Where the reference is sure of no box, those this near to its best are shown.
MOST_CAPTIONS = 12

Draw = Callable[[Image.Image, Array, bool, str, str, int], None]
"""Draws a row. It is told whether that is the reference's, a colour, a caption and a width."""


@dataclass
class BoxChange:
    """What became of one box. A row has four corners, the score and the class."""

    kind: str
    """`lost`, `new`, `moved`, `relabelled` or `same`."""
    before: Array | None
    after: Array | None


def box_changes(
    expected: Array, actual: Array, has_changed: Callable[[Array, Array], bool] | None = None
) -> list[BoxChange]:
    """Pair the boxes that each side is sure of, by their overlap.

    `has_changed` says whether what comes with two such boxes differs, which counts as a move.
    """
    from scipy.optimize import linear_sum_assignment

    best = expected[:, 4].max() if len(expected) else SURE
    bar = SURE if best >= SURE else NEAR_BEST * best
    expected, actual = (rows[rows[:, 4] >= bar] for rows in (expected, actual))
    overlaps, alike = _overlaps(expected, actual), expected[:, None, 5] == actual[:, 5]
    may_pair = overlaps >= np.where(alike, SAME_CLASS_OVERLAP, OTHER_CLASS_OVERLAP)
    # Squared, so that one exact pair outweighs two loose ones in a crowd.
    merits = np.where(may_pair, overlaps**2 * np.where(alike, 1, 0.5), 0)
    assigned = zip(*linear_sum_assignment(merits, maximize=True), strict=True)
    partners = {old: new for old, new in assigned if may_pair[old, new]}
    changes = [
        _paired(row, actual[partners[old]], has_changed)
        if old in partners
        else BoxChange("lost", row, None)
        for old, row in enumerate(expected)
    ]
    unpaired = np.delete(actual, list(partners.values()), 0)
    return changes + [BoxChange("new", None, row) for row in unpaired]


def draw_changes(
    image: Image.Image,
    changes: Sequence[BoxChange],
    scale: float,
    class_name: Callable[[int], str],
    draw: Draw | None = None,
) -> Difference:
    """Draw each change in its kind's colour. A thin line is where the reference has an object.

    With no `draw`, an object is its box.
    """

    def as_box(image: Image.Image, row: Array, _: bool, ink: str, caption: str, width: int) -> None:
        draw_box(image, row[:4] * scale, ink, caption, width)

    draw = draw or as_box
    image, changed = faded(image), [each for each in changes if each.kind != "same"]
    for each in changes:
        if each.before is not None:
            draw(image, each.before, True, CHANGE_COLOURS[each.kind], "", 1)
    for each in changed:
        rows = [row for row in (each.before, each.after) if row is not None]
        names = " to ".join(dict.fromkeys(class_name(int(row[5])) for row in rows))
        caption = f"{names} {rows[-1][4]:.2f}" if len(changed) <= MOST_CAPTIONS else ""
        draw(image, rows[-1], each.after is None, CHANGE_COLOURS[each.kind], caption, 4)
    counts = Counter(each.kind for each in changes)
    return Difference(image, {k: counts[k] for k in CHANGE_COLOURS if counts[k]}, len(changes))


def _paired(
    before: Array, after: Array, has_changed: Callable[[Array, Array], bool] | None
) -> BoxChange:
    if before[5] != after[5]:
        return BoxChange("relabelled", before, after)
    sides = np.tile(abs(before[2:4] - before[:2]), 2).clip(1)
    has_moved = (abs(after[:4] - before[:4]) > LEAST_MOVE * sides).any()
    has_moved = has_moved or (has_changed and has_changed(before, after))
    return BoxChange("moved" if has_moved else "same", before, after)


def _overlaps(first: Array, second: Array) -> Array:
    """The IoU of every pair. A box is at least a pixel wide, so that a flat one finds itself."""
    a, b = first[:, None, :4].astype(float), second[None, :, :4].astype(float)
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2]) + 1
    shared = sides.clip(0).prod(-1)
    areas = [(abs(each[..., 2:] - each[..., :2]) + 1).prod(-1) for each in (a, b)]
    return shared / (areas[0] + areas[1] - shared)
