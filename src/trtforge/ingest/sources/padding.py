"""Which padding leaves a text model's answer as it is for that text alone."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from trtforge.core.records.preprocessing import Side
from trtforge.core.tensors import Array, Arrays, portable, relative_error

TRIAL_TOKENS, TRIAL_PADDING = 11, 5
SAME = 1e-4

Run = Callable[[Arrays], Sequence[Array]]


def padded(text: Mapping[str, Array], count: int, side: Side, token: int) -> Arrays:
    """Return the inputs of a text with `count` more tokens, which the mask leaves out."""
    widths = [(0, 0), (count, 0) if side == "left" else (0, count)]
    return {
        name: np.pad(array, widths, constant_values=token if name == "input_ids" else 0)
        for name, array in text.items()
    }


def harmless_padding(
    run: Run, text: Arrays, sides: Iterable[Side], tokens: Sequence[int]
) -> tuple[Side, int] | None:
    """Return the first side and token with which a text's outputs stay the same, if there is one.

    No config says this. Padding on the left moves the positions of a model such as BERT, while one
    such as XLNet reads its last position, and a decoder knows padding by its token.
    """
    alone = run(text)
    for side in sides:
        for token in dict.fromkeys(tokens):
            outputs = run(padded(text, TRIAL_PADDING, side, token))
            if all(_is_same(*pair, side) for pair in zip(outputs, alone, strict=True)):
                return side, token
    return None


def _is_same(output: Array, alone: Array, side: Side) -> bool:
    own = tuple(slice(-size, None) if side == "left" else slice(size) for size in alone.shape)
    return relative_error(portable(output[own]), portable(alone)) <= SAME
