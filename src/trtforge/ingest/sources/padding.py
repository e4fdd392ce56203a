"""Which padding leaves a text model's answer as it is for that text alone."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from trtforge.core.records.preprocessing import Side
from trtforge.core.tensors import Array, Arrays, portable, relative_error

TRIAL_LENGTHS = (3, 11)
"""In the short text, even the first token is within a convolution's reach of the padding."""
TRIAL_PADDING = 5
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
    run: Run, texts: Sequence[Arrays], sides: Iterable[Side], tokens: Sequence[int]
) -> tuple[Side, int] | None:
    """Return the first side and token with which the texts' outputs stay the same, if any.

    No config says this. Padding on the left moves the positions of a model such as BERT, while one
    such as XLNet reads its last position, and a decoder knows padding by its token.
    """
    alone = [output for text in texts for output in run(text)]
    for side in sides:
        for token in dict.fromkeys(tokens):
            feeds = [padded(text, TRIAL_PADDING, side, token) for text in texts]
            outputs = [output for feed in feeds for output in run(feed)]
            if all(_is_same(*pair, side) for pair in zip(outputs, alone, strict=True)):
                return side, token
    return None


def _is_same(output: Array, alone: Array, side: Side) -> bool:
    own = tuple(slice(-size, None) if side == "left" else slice(size) for size in alone.shape)
    return relative_error(portable(output[own]), portable(alone)) <= SAME
