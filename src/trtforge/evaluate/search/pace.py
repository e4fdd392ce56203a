"""Telling the user how a search is going, and how long it has left."""

import time
from collections.abc import Callable

Say = Callable[[str], None]


def silent(progress: str) -> None:
    """For callers that show no progress."""


class Pace:
    """Reports a search's progress, and estimates the time that it has left."""

    def __init__(self, guess: float = 0) -> None:
        """`guess` is a trial's seconds, until one has been timed."""
        self._guess, self._started, self.trials = guess, time.monotonic(), 0

    def left(self, trials: int) -> str:
        """Call it as each trial starts, with how many may be left. Empty if it cannot tell yet."""
        each = (time.monotonic() - self._started) / self.trials if self.trials else self._guess
        self.trials, seconds = self.trials + 1, each * max(1, trials)
        clock = f"{max(1, round(seconds))} s" if seconds < 90 else f"{round(seconds / 60)} min"
        return f"; up to about {clock} left" if each else ""
