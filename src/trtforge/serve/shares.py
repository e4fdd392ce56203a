"""Work for a pool of threads, in shares that are worth handing over."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from trtforge.batching import chunks

SHARE_S = 0.004
MOST_IN_A_SHARE = 32
# Work that is quicker than this is mostly Python's. Threads that did it side by side would spend
# their time passing the GIL around, so they take turns.
LIGHT_S = 0.0015
MEMORY = 0.9  # How much of the estimate stays after each share.


class Shares:
    """Reading a file takes microseconds, and decoding it milliseconds. The time is measured."""

    def __init__(
        self,
        pool: Executor,
        work: Callable[[Sequence[Any]], None],
        turn: AbstractContextManager[Any],
    ) -> None:
        self._pool, self._work, self._turn = pool, work, turn
        self._seconds, self._things = SHARE_S, 1.0

    @property
    def size(self) -> int:
        """How many things make a share."""
        each_s = self._seconds / self._things
        return MOST_IN_A_SHARE if each_s < LIGHT_S / 3 else max(1, int(SHARE_S / each_s))

    def do(self, things: Sequence[Any]) -> None:
        """Do one share on this thread, and hand over the others."""
        own, *others = chunks(things, self.size)
        for share in others:
            self.hand_over(share)
        self._timed(own)

    def hand_over(self, share: Sequence[Any]) -> None:
        """Have another thread do a share."""
        try:
            self._pool.submit(self._timed, share)
        except RuntimeError:  # The pool has been shut down.
            self._timed(share)

    def _timed(self, share: Sequence[Any]) -> None:
        with self._turn if self._seconds < LIGHT_S * self._things else nullcontext():
            started = time.thread_time()
            self._work(share)
            self._seconds = MEMORY * self._seconds + time.thread_time() - started
            self._things = MEMORY * self._things + len(share)
