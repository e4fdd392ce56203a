"""Which character each of a CTC model's tokens writes, from a list that may leave out the blank."""

import re
import unicodedata
from collections.abc import Callable, Sequence

import numpy as np

from trtforge.core.errors import TrtforgeError, explained
from trtforge.core.tensors import Array

BLANK = "<blank>"
BLANK_NAMES = re.compile(r"blank|[<\[](blank|blk|ctcblank|pad)[>\]]", re.IGNORECASE)
UNLISTED = (0, 1, 2)
"""How many tokens a list may leave out: the blank, and in PaddleOCR's dictionaries the space."""
LEAST_BLANK_SHARE = 0.1
"""A trained model gives its blank in far more of its frames than this."""
LEAST_WORDS, LEAST_LETTERS = 4, 3
RIGHT_TO_LEFT = ("R", "AL")


def blank_of(classes: Sequence[str]) -> int | None:
    """Return the number of the token that is named as the blank, if one is."""
    return next((at for at, name in enumerate(classes) if BLANK_NAMES.fullmatch(name)), None)


def pieces_of(classes: Sequence[str]) -> list[str]:
    """Return what each token writes."""
    blank = blank_of(classes)
    return [
        "" if at == blank else " " if name == "<space>" else name for at, name in enumerate(classes)
    ]


def in_reading_order(text: str) -> str:
    """Frames run from left to right, so they give Arabic and Hebrew backwards."""
    if not any(unicodedata.bidirectional(each) in RIGHT_TO_LEFT for each in text):
        return text
    way_out = "Install the extra `ocr`."
    with explained("text that runs from right to left needs python-bidi.", way_out):
        from bidi import get_display
    return str(get_display(text))


def completed(
    classes: Sequence[str], count: int, best: Sequence[Array], note: Callable[[str], None]
) -> list[str]:
    """Return a name for each of `count` tokens. `best` has some lines' best token in each frame."""
    unlisted, has_blank = count - len(classes), blank_of(classes) is not None
    if has_blank and unlisted == 0:
        return list(classes)
    if has_blank or unlisted not in UNLISTED[1:]:
        raise count_error(count, classes)
    frames = np.concatenate(best)
    first, last = (np.mean(frames == token) for token in (0, count - 1))
    is_last = last > max(first, LEAST_BLANK_SHARE)
    if is_last and unlisted == 2:
        raise TrtforgeError(
            f"the model has {count} tokens, of which {len(classes)} are named. Its last token "
            "looks like the blank, so it is not clear which other one has no name.",
            f"List them all under `classes`, with {BLANK} for the blank.",
        )
    _refuse_other_decoders(best, count - 1 if is_last else 0)
    note(
        f"`classes` names no {BLANK}, so the model's {'last' if is_last else 'first'} token was "
        f"taken for CTC's blank{', and its last for the space' if unlisted == 2 else ''}."
    )
    if is_last:
        return [*classes, BLANK]
    return [BLANK, *classes, " "] if unlisted == 2 else [BLANK, *classes]


def count_error(count: int, classes: Sequence[str]) -> TrtforgeError:
    """Return the error for a list of characters that is not the model's."""
    return TrtforgeError(
        f"the model has {count:,} tokens, and {len(classes):,} are named.",
        "Give its dictionary file as `classes`, or list its characters there in the order of its "
        f"output. Write CTC's blank as {BLANK} and leave out none, or leave out the blank.",
    )


def _refuse_other_decoders(best: Sequence[Array], blank: int) -> None:
    """An attention decoder gives a character in each step and then end tokens, and never a blank.

    Read as CTC, it would lose one of each doubled letter.
    """
    words = [line for line in best if len({*line.tolist()} - {blank}) >= LEAST_LETTERS]
    ends = [line == blank for line in words]
    if len(words) >= LEAST_WORDS and all(e[-1] and (e[1:] >= e[:-1]).all() for e in ends):
        raise TrtforgeError(
            "the model gives no blank before or between any characters, so it seems to be an "
            "attention decoder, and not a CTC model.",
            f"Set `task: other`. If it is a CTC model, list {BLANK} among its `classes`.",
        )
