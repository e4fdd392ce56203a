"""An answer that changed, as the report shows it: images, or a text with its changes."""

import base64
import io
import re
from collections.abc import Sequence
from difflib import SequenceMatcher

from PIL import Image

from trtforge.core.samples import Sample
from trtforge.evaluate.validate.findings import ChangedAnswer, Piece
from trtforge.tasks.item import Window
from trtforge.tasks.task import Answer, Task

AROUND = 12  # Words to show on each side of a change.
MOST_PIECES = 40


def changed_answer(
    task: Task, samples: Sequence[Sample], expected: Sequence[Answer], actual: Sequence[Answer]
) -> ChangedAnswer:
    """For one item, or for a group."""
    windows = [Window(sample.arrays, sample.about) for sample in samples]
    before, after = task.show(expected, windows), task.show(actual, windows)
    first = min(samples, key=lambda sample: sample.number)
    found = ChangedAnswer(index=first.number, name=first.name, place=first.place)
    if isinstance(before, str):
        found.diff = _diff(before, after)[:MOST_PIECES]
    else:
        found.pictures = [jpeg(before), jpeg(after)]
        if difference := task.show_difference(expected[0], actual[0], windows[0]):
            found.difference = jpeg(difference.image)
            found.counts, found.total = difference.counts, difference.total
    return found


def jpeg(image: Image.Image) -> str:
    """In base 64."""
    image.save(encoded := io.BytesIO(), "JPEG", quality=80)
    return base64.b64encode(encoded.getvalue()).decode()


def _diff(before: str, after: str) -> list[Piece]:
    """By lines where there are several, and otherwise by words."""
    unit = r".*\n" if "\n" in before else r"\S+\s*"
    old, new = (
        re.findall(unit, text + ("\n" if "\n" in before else " ")) for text in (before, after)
    )
    pieces = list[Piece]()
    for kind, a, b, c, d in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if kind != "equal":
            pieces += [("lost", "".join(old[a:b])), ("new", "".join(new[c:d]))]
        elif b - a > 2 * AROUND:
            pieces.append(("same", "".join([*old[a : a + AROUND], "… ", *old[b - AROUND : b]])))
        else:
            pieces.append(("same", "".join(old[a:b])))
    return [piece for piece in pieces if piece[1]]
