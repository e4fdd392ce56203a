"""The loop, whatever runs its steps."""

from collections.abc import Sequence
from contextlib import closing
from itertools import islice
from typing import TYPE_CHECKING, Protocol

import numpy as np

from trtforge.core.errors import TrtforgeError
from trtforge.core.tensors import Array, Arrays
from trtforge.runtime.drivers.loop import record as names
from trtforge.runtime.drivers.loop.record import (
    CHOICE,
    NO_TOKEN,
    SCORES,
    STEP_LOGITS,
    Loop,
    following,
)
from trtforge.runtime.drivers.loop.sampling import Sampling

if TYPE_CHECKING:
    from collections.abc import Generator as Closable

    from trtforge.runtime.backends.base import Graph


class Steps(Protocol):
    """Runs a loop's graphs, and keeps the state between its steps."""

    def run(
        self, start: Arrays, count: int, wanted: Sequence[str], edited: bool = False
    ) -> "Closable[Arrays, None, None]":
        """The wanted outputs of each step, from an empty cache.

        With `edited`, the caller writes each token into the history in `start` itself.
        """


class HostSteps:
    """Steps that take and give arrays: ONNX Runtime's, or an emulation's."""

    def __init__(self, loop: Loop, parts: Sequence["Graph"]) -> None:
        self.loop, self.encoders, self.step = loop, parts[:-1], parts[-1]

    def run(
        self, start: Arrays, count: int, wanted: Sequence[str], edited: bool = False
    ) -> "Closable[Arrays, None, None]":
        """As `Steps` says."""
        known, rows = dict(start), len(start[names.HISTORY])
        known[names.SLOTS] = start[names.SLOTS][start[names.PADS].min() :]
        known |= {n: np.zeros((rows, *s[1:]), np.float32) for n, s in self.loop.caches.items()}
        for part in self.encoders:
            known |= part.run({name: known[name] for name in part.inputs}, None)
        for _ in range(count):
            found = self.step.run({name: known[name] for name in self.step.inputs}, None)
            yield {name: found[name] for name in wanted}
            known |= {name: found[following(name)] for name in self.loop.state}
            known |= {names.HISTORY: start[names.HISTORY]} if edited else {}


class Generator:
    """Chooses each row's tokens, one step at a time."""

    def __init__(self, loop: Loop, steps: Steps) -> None:
        self.loop, self.steps = loop, steps
        self.sampling: Sampling | None = None
        """None chooses the likeliest token."""

    def run(self, feed: Arrays) -> Arrays:
        """Each row's tokens, then `NO_TOKEN`. Given `forced`, each step's logits too."""
        most = feed[names.FORCED].shape[1] if names.FORCED in feed else None
        with closing(self.tokens(feed)) as chosen:
            made = np.stack(list(islice(chosen, most)), 1)
        tokens = np.full((len(made), self.loop.output), NO_TOKEN, np.int64)
        tokens[:, : made.shape[1]] = made
        return {names.TOKENS: tokens} | (self._forced(feed) if names.FORCED in feed else {})

    def tokens(
        self, feed: Arrays, count: int | None = None, rows: int | None = None
    ) -> "Closable[Array, None, None]":
        """A token for each row, as it is chosen.

        With a `count`, no token ends a row. With `rows`, it stops once so many rows have ended.
        """
        loop, start = self.loop, self.start(feed)
        history, ends = start[names.HISTORY], set() if count else {*loop.end_tokens}
        draw = self.sampling and self.sampling.drawing(feed, len(history))
        going = [True] * len(history)
        steps = self.steps.run(
            start, count or loop.output, [SCORES if draw else CHOICE], bool(draw)
        )
        with closing(steps):
            for place, found in enumerate(steps, loop.prompt):
                history[:, place] = chosen = draw(found[SCORES]) if draw else found[CHOICE]
                yield np.where(going, chosen, NO_TOKEN)
                going = [g and t not in ends for g, t in zip(going, chosen.tolist(), strict=True)]
                if not any(going[:rows]):
                    return

    def _forced(self, feed: Arrays) -> Arrays:
        loop, start, forced = self.loop, self.start(feed), feed[names.FORCED]
        start[names.HISTORY][:, loop.prompt : loop.prompt + forced.shape[1]] = forced
        logits, choices = [], []
        for at, found in enumerate(self.steps.run(start, forced.shape[1], [STEP_LOGITS, CHOICE])):
            logits.append(_summary(found[STEP_LOGITS][:, 0], forced[:, at], loop.buckets))
            choices.append(found[CHOICE].astype(np.int64))
        return {names.LOGITS: np.stack(logits, 1), names.CHOICES: np.stack(choices, 1)}

    def start(self, feed: Arrays) -> Arrays:
        """A feed with the state before the first step, the caches aside."""
        loop, rows = self.loop, len(next(iter(feed.values())))
        history, pads = np.full((rows, loop.places + 1), NO_TOKEN, np.int64), np.zeros(rows, int)
        if names.IDS in feed and not 0 <= feed[names.IDS].min() <= feed[names.IDS].max():
            raise TrtforgeError(f'"{names.IDS}" holds a negative token.', "Pad with a real one.")
        if loop.start_token is None:
            history[:, : loop.prompt], pads = feed[names.IDS], (feed[names.MASK] == 0).sum(1)
            wanted = np.arange(loop.prompt) >= pads[:, None]
            if pads.max() == loop.prompt or not np.array_equal(feed[names.MASK] != 0, wanted):
                raise TrtforgeError(
                    "a prompt is empty, or its padding does not come first.", "Pad on the left."
                )
        else:
            history[:, 0] = loop.start_token
        return feed | {
            names.SLOTS: np.arange(loop.prompt),
            names.HISTORY: history,
            names.PADS: pads,
            names.BACK: np.zeros(1, np.int64),
        }


def _summary(logits: Array, forced: Array, buckets: int) -> Array:
    """The log of the forced token's chance, and then of the best chance in each bucket."""
    with np.errstate(all="ignore"):  # Validation reports what is not finite.
        logs = logits.astype(np.float32) - logits.max(1, keepdims=True)
        logs -= np.log(np.exp(logs).sum(1, keepdims=True))
    whole = np.hstack([logs, logs[:, : -logs.shape[1] % buckets]])
    best = whole.reshape(len(logs), -1, buckets).max(1)
    return np.hstack([np.take_along_axis(logs, forced[:, None], 1), best])
