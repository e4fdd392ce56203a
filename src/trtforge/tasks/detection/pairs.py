"""An engine's candidate boxes, each beside the reference's, to see what changed."""

import numpy as np

from trtforge.core.config.limits import HALF_WRONG
from trtforge.core.tensors import Array, Arrays
from trtforge.tasks.decisions import MOVED, NOTHING, Decisions
from trtforge.tasks.detection import layouts
from trtforge.tasks.detection.layouts import Candidates
from trtforge.tasks.detection.settings import BoxTask
from trtforge.tasks.task import Used

SURE = 0.25
"""A box that scores less is a guess, which no caller acts on."""
# A box has moved if an edge shifts by this share of its side, on top of a share of the input's side
# that fp16 coordinates cannot resolve.
LEAST_MOVE, GRID = 0.05, 1.5e-3
NEAR_END = 1.05  # A list may drop a row that scores at most this many times its lowest score.
TOP_K_ROWS = 50  # A sorted list this long is a top k, whose last places are on the edge.


class Pairs:
    """The candidates that either side is sure of, and the reference's best."""

    def __init__(self, task: BoxTask, actual: Arrays, expected: Arrays) -> None:
        self.task, own = task, task.options.min_score
        given = task.metadata.min_score if own is None else own
        self.bar = SURE if given is None else max(given, layouts.MIN_SCORE)
        ours, theirs = layouts.candidates(task, actual), layouts.candidates(task, expected)
        scores = _scores(theirs)
        is_top_k = len(scores) >= TOP_K_ROWS and bool((np.diff(scores) <= 0).all())
        self.cutoff = float(scores[-1]) if is_top_k else 0.0
        count = max(len(ours.boxes), len(theirs.boxes))
        ours, theirs = _padded(ours, count), _padded(theirs, count)
        if task.options.layout not in layouts.SUPPRESSED and theirs.quality is None:
            ours = _rows(ours, _assigned(ours, theirs))
        least = min(self.bar, SURE)
        best = scores.max(initial=0) or least
        sure = (_scores(theirs) >= min(least, best)) | (_scores(ours) >= least)
        self.ours, self.theirs = _rows(ours, sure), _rows(theirs, sure)

    def used(self) -> Used:
        """Boxes and scores apart, since coordinates in the hundreds would hide the scores."""
        names, rows = self.task.preprocessing.outputs, self.in_both()
        scores = names.get("scores") or f"{names['boxes']}#scores"
        boxes = (self.ours.boxes[rows], self.theirs.boxes[rows])
        return ({names["boxes"]: boxes} if "boxes" in names else {}) | {
            scores: (self.ours.probabilities[rows], self.theirs.probabilities[rows])
        }

    def extras(self) -> tuple[Array, Array]:
        """The engine's further values and the reference's."""
        rows = self.in_both()
        return self.ours.extras[rows], self.theirs.extras[rows]

    def decisions(self, size: tuple[int, int], reshaped: Array | float = 0) -> Decisions:
        """Whether each candidate is a box, of which class, and where. `size` is the input's.

        `reshaped` is the share of each one's mask that has changed, where that counts as a move.
        """
        (actual, _), (expected, score) = self._choices(self.ours), self._choices(self.theirs)
        # The reference's score for the engine's class, which a list of boxes does not hold.
        rival = np.where(self._labels(self.ours) == self._labels(self.theirs), score, 0)
        if self.theirs.labels is None:
            rival = self.theirs.probabilities[np.arange(len(score)), self._labels(self.ours)]
        gaps = np.select(
            [actual == NOTHING, expected == NOTHING],
            [score - self.bar, self.bar - rival],
            np.maximum(score - rival, self.bar - rival),
        )
        gaps = np.where(abs(_scores(self.ours) - score) > HALF_WRONG, np.inf, gaps)
        of_box, of_input = self._shifts(size)
        has_moved = (of_box > LEAST_MOVE) | (reshaped > 0)
        moved = (actual == expected) & (expected != NOTHING) & has_moved
        # A move is never a tie. Its error is a share of the input, unless it leaves the box behind.
        moves = np.where(of_box > 1, of_box, np.maximum(of_input, LEAST_MOVE))
        moves = np.maximum(moves, reshaped)
        actual, gaps = np.where(moved, MOVED, actual), np.where(moved, moves, gaps)
        if self.cutoff:
            past_cutoff = np.maximum(score, _scores(self.ours)) - self.cutoff
            gaps = np.minimum(gaps, past_cutoff)
        return Decisions(expected, actual, gaps)

    def in_both(self) -> Array:
        """Without the rows at the end of a list, which one side may have dropped or swapped."""
        scores = _scores(self.ours), _scores(self.theirs)
        lowest, highest = np.minimum(*scores), np.maximum(*scores)
        is_dropped = (lowest == 0) & (highest <= NEAR_END * self.bar)
        return ~(is_dropped | (highest <= NEAR_END * self.cutoff))

    def _labels(self, side: Candidates) -> Array:
        return side.probabilities.argmax(1) if side.labels is None else side.labels.astype(int)

    def _choices(self, side: Candidates) -> tuple[Array, Array]:
        scores = _scores(side)
        return np.where(scores >= self.bar, self._labels(side), NOTHING), scores

    def _shifts(self, size: tuple[int, int]) -> tuple[Array, Array]:
        """How far each box's worst edge or point moved, as a share of its side and the input's."""
        ours, theirs = (layouts.corners(self.task, s.boxes, size) for s in (self.ours, self.theirs))
        sides = np.tile(abs(theirs[:, 2:] - theirs[:, :2]), 2).clip(1)
        shifts = abs(ours - theirs) - GRID * max(size)
        shares = shifts / sides
        if (points := self.task.points(theirs, self.theirs.extras, size)) is not None:
            moved = abs(self.task.points(ours, self.ours.extras, size) - points).max(2)
            moved -= GRID * max(size)
            shares = np.hstack([shares, moved / sides.max(1, keepdims=True)])
            shifts = np.hstack([shifts, moved])
        return shares.max(1, initial=0), shifts.max(1, initial=0) / max(size)


def _scores(side: Candidates) -> Array:
    return side.probabilities.max(1, initial=0)


def _rows(side: Candidates, rows: Array) -> Candidates:
    return Candidates._make(each if each is None else each[rows] for each in side)


def _padded(side: Candidates, count: int) -> Candidates:
    """With rows that score nothing, up to `count` in all."""

    def pad(array: Array) -> Array:
        return np.pad(array, [(0, count - len(array))] + [(0, 0)] * (array.ndim - 1))

    return Candidates._make(each if each is None else pad(each) for each in side)


def _assigned(ours: Candidates, theirs: Candidates) -> Array:
    """For each of the reference's rows, the engine's nearest one, since a model may sort them."""
    from scipy.optimize import linear_sum_assignment
    from scipy.spatial.distance import cdist

    unit = np.abs(theirs.boxes).max(initial=1e-6)
    flat = [
        np.nan_to_num(np.hstack([each.boxes / unit, each.probabilities])) for each in (theirs, ours)
    ]
    distances = cdist(*flat, "cityblock")
    if ours.labels is not None and theirs.labels is not None:
        distances += LEAST_MOVE * (theirs.labels[:, None] != ours.labels)
    # A row that scores nothing is padding, so where it lies must not decide who gets a real one.
    weights = np.maximum(_scores(theirs)[:, None], _scores(ours))
    return linear_sum_assignment(distances * weights)[1]
