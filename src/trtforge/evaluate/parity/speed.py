"""Timing a model's own library on the GPU, from raw items and as a model alone."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, islice
from typing import Any

import torch

from trtforge.core.records.library import LibrarySpeed
from trtforge.ingest.libraries.library import Library

ITEMS_S, ALONE_S = 0.6, 0.15
LEAST_BATCHES = 3


def time_library(library: Library, items: Sequence[Any], batch: int) -> LibrarySpeed:
    """Time one process that answers the items in order, a batch at a time."""
    stream = cycle(items)

    def next_batch() -> object:
        return library.run(list(islice(stream, batch)))

    first = list(islice(stream, batch))
    library.run(first)  # The first call chooses kernels, and allocates.
    seconds = list(_seconds(next_batch, ITEMS_S))
    alone = library.model_alone(first)
    return LibrarySpeed(
        batch=batch,
        precision="fp32" if library.request.device == "cpu" else "fp16",
        items_per_second=batch * len(seconds) / sum(seconds),
        eager_ms=1000 * statistics.median(_seconds(alone, ALONE_S)) if alone else None,
    )


def _seconds(work: Callable[[], object], duration: float) -> Iterator[float]:
    count, end = 0, time.perf_counter() + duration
    while count < LEAST_BATCHES or time.perf_counter() < end:
        started = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        yield time.perf_counter() - started
        count += 1
