"""Oriented detection: its corners, its overlap, its labels and its scores."""

import numpy as np
import pytest
from answer_cases import Case, RotatedDetector
from tiny_objects import Read

from trtforge import TrtforgeError
from trtforge.tasks.oriented import probiou

TASK = "oriented-detection"
# Two thin boxes that cross, a repeat of the first, and some background.
HEAD = np.array(
    [
        [32, 32, 40, 8, 0.9, np.pi / 2],
        [32, 32, 40, 8, 0.8, 0],
        [33, 32, 40, 8, 0.7, np.pi / 2],
        *[[9, 9, 4, 4, 1e-4, 0.5]] * 9,
    ]
)
UPRIGHT = [[56, 104], [72, 104], [72, 24], [56, 24]]


def test_boxes_that_cross_both_stay_and_a_repeat_goes(tmp_path):
    first, second = Read(TASK, tmp_path, {"out": HEAD.T}).answer
    assert np.array(first["corners"]) == pytest.approx(np.array(UPRIGHT), abs=1e-4)
    assert (second.keys(), second["score"]) == ({"label", "score", "corners"}, pytest.approx(0.8))


def test_the_overlap_is_that_of_two_gaussians():
    box = np.array([-6, -3, 6, 3, 1, 0, 0.3])
    moved = box + np.array([*[2 * np.cos(0.3), 2 * np.sin(0.3)] * 2, 0, 0, 0])
    turned = np.array([-3, -6, 3, 6, 1, 0, 0.3 + np.pi / 2])
    along = 2**2 / (8 * 12**2 / 12)  # The Bhattacharyya distance of a shift along the long side.
    assert probiou(box, moved) == pytest.approx(1 - np.sqrt(1 - np.exp(-along)))
    assert probiou(box, turned) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("start", range(4))
def test_a_label_may_start_at_any_corner_in_either_format(start, tmp_path):
    corners = np.roll(UPRIGHT, start, 0)[:: 1 if start % 2 else -1].ravel()
    line = " ".join(map(str, [0, *corners / 128]))
    for labels in (line, [{"bbox": [56, 24, 16, 80], "segmentation": [corners.tolist()]}]):
        assert Read(TASK, tmp_path, {"out": HEAD.T}, labels).scores == {"map": pytest.approx(1)}


def test_upright_labels_and_angles_in_degrees_are_refused(tmp_path):
    with pytest.raises(TrtforgeError, match="line 1: this is no rotated box"):
        Read(TASK, tmp_path, {"out": HEAD.T}, "0 .5 .5 .2 .2 0.3")
    with pytest.raises(TrtforgeError, match="no angle in radians"):
        Read(TASK, tmp_path, {"out": (HEAD * [1, 1, 1, 1, 1, 57]).T})


def test_a_wrong_angle_fails(tmp_path):
    assert Case(RotatedDetector("rows"), 12, tmp_path).spoil([2], fault="angle").verdict().problems
