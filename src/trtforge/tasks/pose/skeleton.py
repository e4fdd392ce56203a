"""Keypoints drawn on an image. Seventeen are taken for COCO's person, and joined by its limbs."""

from itertools import pairwise

from PIL import Image, ImageDraw

from trtforge.core.tensors import Array
from trtforge.tasks.modalities.drawing import pen_scale

VISIBLE = 0.5
"""A keypoint that scores less is probably hidden, or outside the image."""
PERSON = 17
CHAINS = ((3, 1, 0, 2, 4), (9, 7, 5, 6, 8, 10), (15, 13, 11, 12, 14, 16), (5, 11), (6, 12))
"""Ear to ear, hand to hand, foot to foot, and the two sides of the trunk."""


def draw_keypoints(
    image: Image.Image, points: Array, ink: str | tuple[int, ...], width: int
) -> None:
    """Draw the visible ones of `[keypoints, 3]`, whose positions are in the image's pixels."""
    pen, thickness = ImageDraw.Draw(image), max(1, round(width * pen_scale(image) / 2))
    places = {n: (x, y) for n, (x, y, score) in enumerate(points.tolist()) if score >= VISIBLE}
    for chain in CHAINS if len(points) == PERSON else ():
        for start, end in pairwise(chain):
            if start in places and end in places:
                pen.line([places[start], places[end]], ink, thickness)
    for place in places.values():
        pen.circle(place, 2 * thickness, ink, "black" if width > 1 else None)
