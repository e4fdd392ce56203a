"""The pictures of what an engine changed."""

import numpy as np
from PIL import Image, ImageColor

from trtforge.tasks.detection.differences import box_changes, draw_changes
from trtforge.tasks.modalities.drawing import CHANGE_COLOURS, differing_pixels

NO_BOXES = np.zeros((0, 6))


def box(left, top, score=0.9, number=0):
    return [left, top, left + 50, top + 50, score, number]


def ink(kind):
    return ImageColor.getrgb(CHANGE_COLOURS[kind])


def test_each_kind_of_change_to_a_box_is_counted_and_has_its_colour():
    expected = [box(0, 30), box(100, 30), box(200, 30), box(300, 30), box(0, 130, 0.1)]
    actual = [box(400, 30), box(300, 30, number=1), box(110, 30), box(1, 30, 0.8)]
    changes = box_changes(np.array(expected), np.array(actual))
    drawn = draw_changes(Image.new("RGB", (1000, 400)), changes, 2, str)
    assert drawn.counts == dict.fromkeys(["lost", "new", "moved", "relabelled", "same"], 1)
    lefts = {"same": 0, "moved": 110, "lost": 200, "relabelled": 300, "new": 400}
    assert all(drawn.image.getpixel((2 * x, 120)) == ink(kind) for kind, x in lefts.items())


def test_a_lost_box_in_a_crowd_does_not_move_its_neighbours():
    crowd = np.array([box(8 * at, 0) for at in range(6)])
    assert [each.kind for each in box_changes(crowd, crowd[1:])] == ["lost", *["same"] * 5]


def test_an_image_may_have_no_boxes_or_only_faint_ones():
    sure, faint = np.array([box(0, 0)]), np.array([box(0, 0, 0.1)])
    pairs = (sure, NO_BOXES), (NO_BOXES, sure), (NO_BOXES, faint), (faint, faint * 0.999)
    kinds = [[each.kind for each in box_changes(*pair)] for pair in pairs]
    assert kinds == [["lost"], ["new"], [], ["same"]]


def test_one_differing_pixel_of_a_large_mask_is_counted_and_stays_visible():
    expected = np.zeros((1000, 2000), np.uint16)
    (actual := expected.copy())[505, 1503] = 7
    drawn = differing_pixels(Image.new("RGB", (200, 100)), expected, actual)
    assert (drawn.counts, drawn.total) == ({"pixels": 1}, 2_000_000)
    assert np.argwhere((np.asarray(drawn.image) == ink("pixels")).all(2)).tolist() == [[50, 150]]
