"""Windows from any number of callers, joined into batches."""

import math
import threading
import time
from collections import deque
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

# The windows of a long call wait this long for its other items, since its caller waits for all.
PATIENT_S = 0.05
# A batch that is not full starts only while fewer than this many run. Until then it grows.
MOST_SHORT = 2


class Waiting(NamedTuple):
    """A window that has no batch yet."""

    thing: Any
    since: float
    place: int
    is_patient: bool


class Batcher:
    """A batch leaves when it is full, when its wait is over, or when nothing could join it."""

    def __init__(self, size: int, wait_s: float, most_behind: int) -> None:
        """Nor does one stay once `most_behind` others have come, for its caller would stall."""
        self._size, self._wait_s, self._most_behind = size, wait_s, most_behind
        self._changed = threading.Condition()
        self._queues: dict[Hashable, deque[Waiting]] = {}
        self._coming = self._running = self._count = 0
        self._is_closed = False

    def expect(self, items: int) -> bool:
        """Say that some items are being encoded. False once it is closed."""
        with self._changed:
            is_open = not self._is_closed
            self._coming += items * is_open
            return is_open

    def put(self, things: Iterable[tuple[Hashable, Any, bool]], items: int) -> None:
        """The windows of so many expected items, each with its kind and whether it is patient."""
        now = time.perf_counter()
        with self._changed:
            self._coming -= items
            matters = not (self._coming or self._running)
            for kind, thing, is_patient in things:
                queue = self._queues.setdefault(kind, deque())
                matters |= not queue or (queue[0].is_patient and not is_patient)
                queue.append(Waiting(thing, now, self._count, is_patient))
                self._count += 1
                matters |= len(queue) >= self._size
            if matters:
                self._changed.notify()

    def take(self) -> list[Any] | None:
        """The next batch, after which `finish` is due. None once it is closed and has no work."""
        with self._changed:
            while self._queues or self._coming or not self._is_closed:
                due = {kind: self._due(queue) for kind, queue in self._queues.items()}
                kind = min(due, key=due.__getitem__, default=None)
                if (left := due.get(kind, math.inf) - time.perf_counter()) > 0:
                    self._changed.wait(None if left == math.inf else left)
                    continue
                queue = self._queues[kind]
                batch = [queue.popleft().thing for _ in range(min(len(queue), self._size))]
                if not queue:
                    del self._queues[kind]
                self._running += 1
                if self._queues:
                    self._changed.notify()
                return batch
            self._changed.notify_all()
            return None

    def finish(self) -> None:
        """A batch is done."""
        with self._changed:
            self._running -= 1
            if self._queues:
                self._changed.notify()

    def close(self) -> None:
        """Take no more items. Those that are on their way still get their turn."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _due(self, queue: deque[Waiting]) -> float:
        first, is_passed = queue[0].since, self._count - queue[0].place > self._most_behind
        if len(queue) >= self._size or is_passed or not (self._coming or self._running):
            return first
        if self._running >= MOST_SHORT:
            return math.inf
        if not self._coming:
            return first + self._wait_s
        hurried = next((each.since for each in queue if not each.is_patient), math.inf)
        return min(first + max(PATIENT_S, self._wait_s), hurried + self._wait_s)
