"""Work for a pool of threads, in shares that are worth handing over."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any

from trtforge.batching import chunks

SHARE_S = 0.004
MOST_IN_A_SHARE = 32
MEMORY = 0.8  # How much of the estimate stays after each share.


class Shares:
    """Reading a file takes microseconds, and decoding it milliseconds. The time is measured."""

    def __init__(self, pool: Executor, work: Callable[[Sequence[Any]], None]) -> None:
        self._pool, self._work, self._each_s = pool, work, SHARE_S

    @property
    def size(self) -> int:
        """How many things make a share."""
        return max(1, int(SHARE_S / max(self._each_s, SHARE_S / MOST_IN_A_SHARE)))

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
        started = time.thread_time()
        self._work(share)
        each_s = (time.thread_time() - started) / len(share)
        self._each_s = MEMORY * self._each_s + (1 - MEMORY) * each_s
