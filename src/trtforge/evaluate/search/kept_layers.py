"""The shortest run of the most sensitive layers whose keeping at a higher precision passes."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache

from onnx import ModelProto

from trtforge.compiler.graph.walk import consumers
from trtforge.compiler.graph.widen import EXACT
from trtforge.compiler.precision.lower import Lowering
from trtforge.core.errors import UnsupportedError
from trtforge.core.precisions import QUANTIZED
from trtforge.evaluate.search.pace import Pace, Say, silent
from trtforge.evaluate.validate.findings import Accuracy

Judge = Callable[[ModelProto], Accuracy]


@dataclass
class Kept:
    """The layers to keep in fp32, and those to keep at 16 bits."""

    fp32: list[str]
    half: list[str]
    share_left: float
    """Of the multiply-adds, in the precision."""


def fewest_to_keep(
    lowering: Lowering,
    judge: Judge,
    order: Sequence[str],
    overflowing: Sequence[str] = (),
    say: Say = silent,
    seconds: float = 0,
) -> Kept | None:
    """Double the run until it passes, then bisect. None if only keeping every layer would do.

    `seconds` is a guess at the length of a trial.
    """
    pace, most_trials = Pace(seconds), 2 * len(order).bit_length() + 1

    def keeping(count: int) -> tuple[list[str], list[str]]:
        if lowering.precision in QUANTIZED:
            return list(overflowing), list(order[:count])
        with_readers = _with_readers(lowering.source, order[:count])
        return list(dict.fromkeys([*overflowing, *with_readers])), []

    @cache
    def share_if_passes(count: int) -> float | None:
        """-1 where nothing is left at the precision, which is no repair but ends the search."""
        left = pace.left(most_trials - pace.trials)
        say(f"Trying with the worst {count} of {len(order)} layers kept{left}.")
        try:
            lowered = lowering.lower(*keeping(count))
        except UnsupportedError:
            return -1
        problems = judge(lowered.model).problems
        return None if problems else lowered.shares.multiply_adds.get(lowering.precision, 0)

    low = high = 0 if overflowing else 1
    while high < len(order) and share_if_passes(high) is None:
        low, high = high + 1, min(len(order), 2 * high or 1)
    most_trials = pace.trials + (high - low).bit_length() + 1
    count = low + bisect_left(range(low, high), True, key=lambda n: share_if_passes(n) is not None)
    share = share_if_passes(count)
    return Kept(*keeping(count), share) if share is not None and share >= 0 else None


def _with_readers(model: ModelProto, layers: Collection[str]) -> list[str]:
    """A result stays unrounded only if what reads it is in fp32 too."""
    readers, kept = consumers(model.graph), set(layers)
    for node in model.graph.node:
        if node.name in layers or (node.name in kept and node.op_type in EXACT):
            kept.update(reader.name for name in node.output for reader in readers[name])
    return [node.name for node in model.graph.node if node.name in kept]
