"""Work for a pool of threads, in shares that are worth handing over."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from typing import Any

SHARE_S = 0.004
MOST_IN_A_SHARE = 32
# Work that is quicker than this is mostly Python's. Threads that did it side by side would spend
# their time passing the GIL around, so one thread does it for all.
LIGHT_S = 0.001
MEMORY = 0.9  # How much of the estimate stays after each share.


class Shares:
    """Reading a file takes microseconds, and decoding it milliseconds. The time is measured."""

    def __init__(self, pool: Executor, threads: int, work: Callable[[Sequence[Any]], None]) -> None:
        self._pool, self._threads, self._work = pool, threads, work
        self._lock, self._waiting, self._working = threading.Lock(), deque[Any](), 0
        self._seconds, self._things = SHARE_S, 1.0

    @property
    def size(self) -> int:
        """How many things make a share."""
        if self._is_light:
            return MOST_IN_A_SHARE
        return max(1, int(SHARE_S * self._things / self._seconds))

    def add(self, things: Iterable[Any], here: bool) -> None:
        """With `here`, this thread does a share, unless enough others are at work."""
        with self._lock:
            self._waiting += things
            reserved = self._reserve_workers()
        self._start(reserved - here)
        if here and reserved:
            self._work_off(once=True)

    @property
    def _is_light(self) -> bool:
        return self._seconds < LIGHT_S * self._things

    def _reserve_workers(self) -> int:
        free = (1 if self._is_light else self._threads) - self._working
        reserved = max(0, min(free, math.ceil(len(self._waiting) / self.size)))
        self._working += reserved
        return reserved

    def _start(self, threads: int) -> None:
        for _ in range(threads):
            try:
                self._pool.submit(self._work_off)
            except RuntimeError:  # The pool has been shut down.
                self._work_off()

    def _work_off(self, once: bool = False) -> None:
        """As one of the threads that were reserved. It stays on only if it is reserved again."""
        stays = True
        while stays:
            with self._lock:
                share = [self._waiting.popleft() for _ in range(min(self.size, len(self._waiting)))]
            started, stays = time.thread_time(), False
            try:
                if share:
                    self._work(share)
                stays = not once
            finally:
                with self._lock:
                    if share:
                        self._seconds = MEMORY * self._seconds + time.thread_time() - started
                        self._things = MEMORY * self._things + len(share)
                    self._working -= 1
                    reserved = self._reserve_workers()
                stays = stays and reserved > 0
                self._start(reserved - stays)
