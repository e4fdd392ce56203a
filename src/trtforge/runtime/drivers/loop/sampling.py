"""Drawing tokens by their probabilities, on the host."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from trtforge.core.errors import TrtforgeError
from trtforge.core.tensors import Array, Arrays
from trtforge.runtime.drivers.loop.record import FORCED


@dataclass(frozen=True)
class Sampling:
    """Draws tokens by temperature and top-p."""

    temperature: float = 1.0
    top_p: float = 1.0
    seed: int | None = 0
    """With None, each call draws other tokens."""

    def __post_init__(self) -> None:
        if not (0 < self.temperature < np.inf and 0 < self.top_p <= 1):
            raise TrtforgeError(
                f"cannot sample with temperature {self.temperature} and top_p {self.top_p}.",
                "Give a temperature above 0, and a top_p above 0 and at most 1.",
            )

    def drawing(self, feed: Arrays, rows: int) -> Callable[[Array], Array]:
        """From a step's scores to its tokens. A row's numbers follow from its item and the seed."""
        given = [array for name, array in sorted(feed.items()) if name != FORCED]
        items = (zlib.crc32(b"".join(a[row].tobytes() for a in given)) for row in range(rows))
        randoms = [
            np.random.default_rng(None if self.seed is None else [self.seed, n]) for n in items
        ]
        return lambda scores: np.array(list(map(self._draw, scores, randoms)))

    def _draw(self, scores: Array, random: np.random.Generator) -> int:
        weights = np.exp((scores.astype(np.float64) - scores.max()) / self.temperature)
        if self.top_p < 1:
            # Together, the tokens under this floor hold too little to reach into the top.
            floor = (1 - self.top_p) * weights.sum() / len(weights)
            best = np.sort(weights[weights >= floor])[::-1]
            last = np.searchsorted(np.cumsum(best), self.top_p * weights.sum())
            weights[weights < best[min(last, len(best) - 1)]] = 0
        totals = np.cumsum(weights)
        return min(
            int(np.searchsorted(totals, random.random() * totals[-1], "right")), len(totals) - 1
        )
