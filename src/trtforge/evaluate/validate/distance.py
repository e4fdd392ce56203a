"""The L2 distance between two streams of outputs, from Polygraphy's comparator."""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from polygraphy.comparator import Comparator, IterationResult, L2CompareFunc, RunResults
from polygraphy.logger import G_LOGGER

from trtforge.core.tensors import Array

G_LOGGER.module_severity = G_LOGGER.CRITICAL + 1
# A call costs 5 ms however little it compares, so each gets about this many values.
VALUES_PER_CALL = 2**20


class Distance:
    """Adds up the L2 distance between two outputs, over samples."""

    def __init__(self) -> None:
        self._waiting: list[tuple[Array, Array]] = []
        self._values, self._total = 0, 0.0

    def add(self, actual: Array, expected: Array) -> None:
        """Count one more sample."""
        self._waiting.append((actual.ravel(), expected.ravel()))
        self._values += actual.size
        if self._values >= VALUES_PER_CALL:
            self.total()

    def total(self) -> float:
        """The distance over every sample so far."""
        if self._values:
            actual, expected = map(np.concatenate, zip(*self._waiting, strict=True))
            with _without_torch():
                self._total = math.hypot(self._total, _distance(actual, expected))
        self._waiting, self._values = [], 0
        return self._total


def _distance(actual: Array, expected: Array) -> float:
    runs = RunResults()
    for runner, values in (("actual", actual), ("reference", expected)):
        runs.append((runner, [IterationResult({"output": values}, runner_name=runner)]))
    (result,) = Comparator.compare_accuracy(runs, compare_func=[L2CompareFunc()])
    return result["actual", "reference"][0]["output"].l2_norm


@contextmanager
def _without_torch() -> Iterator[None]:
    """To see whether an array is a tensor, Polygraphy would import PyTorch, which takes seconds."""
    hidden = sys.modules.setdefault("torch", None) is None  # type: ignore[arg-type]
    try:
        yield
    finally:
        if hidden:
            del sys.modules["torch"]
