"""A library's objects in an image, with any masks, keypoints or corners that they have."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trtforge.core.tensors import Array
from trtforge.ingest.libraries.answers import (
    BOX_PIXELS,
    BOX_SHARE,
    ClassName,
    Difference,
    Expected,
    close,
    shown,
)
from trtforge.tasks.instances import run_lengths

STEPS = ("activation", "box units", "the corners", "the keypoints", "the masks")
"""Those in which two objects are compared, in order."""
MOST_UNMATCHED = 0.1
"""Rounding can tip NMS, and with it a few of many objects. A fault changes far more."""
MASK_SHARE, SPECK = 0.02, 16
TIE = 1e-4

Entry = Mapping[str, Any]


@dataclass
class Objects(Expected):
    """Entries like a bundle's own, but that each has a `class`, and any `mask` is an array."""

    entries: Sequence[Entry]
    size: tuple[int, int]
    min_score: float
    """Both sides give their objects from this score, or else as many as `most`."""
    most: int | None = None
    slack: float = 0
    """How many pixels further a position may be off, where the library itself rounds it."""
    mask_reach: int = 1
    """How many pixels a mask's edge may be off."""

    def difference(self, ours: Any, class_name: ClassName) -> Difference | None:
        """No object may be invented, and none lost unless it is on the edge of being kept."""
        theirs = [{**each, "label": class_name(each["class"])} for each in self.entries]
        ours = [e | {"mask": run_lengths.decode(e["mask"])} if "mask" in e else e for e in ours]
        scores = np.array([each["score"] for each in theirs])
        edge = scores.min() if len(theirs) == self.most else self.min_score
        labels = np.array([each["label"] for each in theirs], str)
        found, unmatched = set[int](), list[tuple[Entry, Difference]]()
        for each in ours:
            step, other = 0, None
            alike = close(each["score"], scores) & (labels == each["label"])
            for at in np.flatnonzero(alike).tolist():
                if (own := self._steps_passed(each, theirs[at])) > step:
                    step, other = own, at
                if step == len(STEPS):
                    found.add(at)
                    break
            else:
                near = "no such object" if other is None else _described(theirs[other], step)
                unmatched.append((each, Difference(STEPS[step], _described(each, step), near)))
        for each in (each for at, each in enumerate(theirs) if at not in found):
            lost = Difference("the choice of boxes", "no such object", _described(each, 0))
            unmatched.append((each, lost))

        def is_close_call(each: Entry) -> bool:
            is_tied = found and np.isclose(each["score"], scores, TIE, 0).sum() > 1
            is_speck = "mask" in each and each["mask"].sum() < SPECK
            return bool(each["score"] < edge or close(each["score"], edge) or is_tied or is_speck)

        faults = [difference for each, difference in unmatched if not is_close_call(each)]
        return faults[0] if len(faults) > MOST_UNMATCHED * (len(ours) + len(theirs)) else None

    def _steps_passed(self, ours: Entry, theirs: Entry) -> int:
        reach = BOX_PIXELS + BOX_SHARE * max(self.size) + self.slack
        if "box" in theirs:
            box = np.clip(theirs["box"], 0, self.size * 2)
            if abs(box - ours["box"]).max() > reach:
                return STEPS.index("box units")
        if "corners" in theirs:  # Either may start from any corner.
            gaps = abs(np.array(ours["corners"])[:, None] - theirs["corners"]).max(2)
            if max(gaps.min(0).max(), gaps.min(1).max()) > reach:
                return STEPS.index("the corners")
        if "keypoints" in theirs and not self._has_keypoints(ours, theirs["keypoints"], reach):
            return STEPS.index("the keypoints")
        if "mask" in theirs and not self._has_mask(ours["mask"], theirs["mask"]):
            return STEPS.index("the masks")
        return len(STEPS)

    def _has_keypoints(self, ours: Entry, theirs: Array, reach: float) -> bool:
        """A library may put a point that it is not sure of at the origin."""
        points = np.array(ours["keypoints"])
        if len(points) != len(theirs):
            return False
        gaps = abs(points[:, :2] - theirs[:, :2].clip(0, self.size))[theirs[:, :2].any(1)]
        has_scores = theirs.shape[1] == 2 or close(points[:, 2], theirs[:, 2]).all()
        return bool(gaps.max(initial=0) <= reach and has_scores)

    def _has_mask(self, ours: Array, theirs: Array) -> bool:
        from scipy.ndimage import maximum_filter, minimum_filter

        if ours.shape != theirs.shape:
            return False
        either = ours | theirs
        if np.sum(ours != theirs) <= (allowed := MASK_SHARE * either.sum() + SPECK):
            return True
        side = 2 * (self.mask_reach + int(np.ceil(self.slack))) + 1
        is_on_edge = maximum_filter(theirs, side) != minimum_filter(theirs, side)
        return bool(np.sum((ours != theirs) & ~is_on_edge) <= allowed)


def _described(entry: Entry, step: int) -> str:
    what = f"{entry['label']} {entry['score']:.4g}"
    if STEPS[step] == "the masks":
        return f"{what}, with a mask of {entry['mask'].sum():,} pixels"
    keys = ["keypoints"] if STEPS[step] == "the keypoints" else ["box", "corners"]
    return " at ".join([what, *(shown(entry[key]) for key in keys if key in entry)])
