"""The shortest run of the most sensitive layers whose keeping at a higher precision passes."""

import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from onnx import ModelProto

from trtforge.compiler.graph.multiply_adds import TENSOR_CORE_OPS
from trtforge.compiler.graph.walk import consumers, nodes
from trtforge.compiler.graph.widen import EXACT
from trtforge.compiler.precision.lower import Lowering
from trtforge.compiler.precision.subgraphs import flattened
from trtforge.core.errors import UnsupportedError
from trtforge.core.precisions import QUANTIZED
from trtforge.evaluate.search.pace import Pace, Say, silent
from trtforge.evaluate.validate.findings import Accuracy

# A layer with no multiply-adds still costs a cast to keep: this share of an average layer's work.
LEAST_COST = 0.1
LARGEST_ERROR = 1e6  # Stands for that of a layer that overflows.
CLOSE = 16  # A run that is within one part in so many of the shortest will do.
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
    first: int = 0,
    deadline: float = math.inf,
    give_up_at: float = math.inf,
    surest: int = 0,
) -> Kept | None:
    """Double the run until it passes, then bisect. None if only keeping every layer would do.

    `seconds` is a guess at the length of a trial, and `first` at that of the run. No further trial
    starts that would end after the `deadline`. The shortest run that has passed then stands.
    Until one has passed, `give_up_at` is a deadline too, after which only the `surest` is tried.
    """
    pace, most_trials = Pace(seconds), 2 * len(order).bit_length() + 1

    def keeping(count: int) -> tuple[list[str], list[str]]:
        if lowering.precision in QUANTIZED:
            return list(overflowing), list(order[:count])
        with_readers = _with_readers(lowering.source, {*order[:count]}, lowering.tf32)
        return list(dict.fromkeys([*overflowing, *with_readers])), []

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

    # Every count under `low` fails, and `high` does not.
    low, high, best = 0 if overflowing else 1, None, None
    count, surest = min(max(first, low), len(order)), min(surest, len(order))
    while True:
        started, share = time.monotonic(), share_if_passes(count)
        if share is None:
            low = count + 1
        else:
            high, best = count, Kept(*keeping(count), share) if share >= 0 else best
        if high is None:
            count = min(len(order), 2 * count or 1)
        else:
            count, most_trials = (low + high) // 2, pace.trials + (high - low).bit_length()
        is_done = count < low or (high is not None and high - low <= (high // CLOSE if best else 0))
        until = deadline if best else min(deadline, give_up_at)
        is_late = share != -1 and 2 * time.monotonic() - started > until
        if is_late and high is None and low <= surest:
            count = max(count, surest)
        elif is_done or is_late:
            return best


def by_error_for_work(
    ranking: Sequence[tuple[str, float]], costs: Mapping[str, int], left: float = 0
) -> list[str]:
    """Errors add in squares, so layers are kept in order of squared error for their work.

    `left` is the share of the error that may stay. However cheap they are, the layers that add
    only half of that between them come last.
    """
    least = 1 + LEAST_COST * sum(costs.values()) / max(1, len(costs))
    squares = {layer: min(error, LARGEST_ERROR) ** 2 for layer, error in ranking}
    rising, spare = (
        sorted(squares, key=squares.__getitem__),
        (left / 2) ** 2 * sum(squares.values()),
    )
    totals = accumulate(map(squares.__getitem__, rising))
    slight = {layer for layer, total in zip(rising, totals, strict=True) if total < spare}
    return sorted(squares, key=lambda n: (n in slight, -squares[n] / (least + costs.get(n, 0))))


def _with_readers(model: ModelProto, layers: Collection[str], tf32: bool) -> list[str]:
    """A result stays unrounded only if what reads it is in fp32 too, and no matmul in TF32."""
    flat, kept = flattened(model).graph, set(layers)
    readers = consumers(flat)
    rounding = TENSOR_CORE_OPS if tf32 else set()
    for node in flat.node:
        if node.name in layers or (node.name in kept and node.op_type in EXACT):
            following = (reader for name in node.output for reader in readers[name])
            kept.update(reader.name for reader in following if reader.op_type not in rounding)
    return [node.name for node in nodes(model.graph) if node.name in kept]
