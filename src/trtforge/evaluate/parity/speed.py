"""Timing a model's own library on the GPU, from raw items and as a model alone."""

import statistics
from collections.abc import Callable, Sequence
from itertools import cycle, islice
from typing import Any

import torch

from trtforge.core.config.timing import Benchmark
from trtforge.core.records.library import LibrarySpeed
from trtforge.evaluate.benchmark.host import time_calls, time_warm_calls
from trtforge.ingest.libraries.library import Library

ITEMS = Benchmark(duration_s=0.6, iterations=2)
ALONE = Benchmark(warmup_ms=0, duration_s=0.15, iterations=2)


def time_library(library: Library, items: Sequence[Any], batch: int) -> LibrarySpeed:
    """Time one process that answers the items in order, a batch at a time.

    The model alone gets its best run, from before and after that. It is bound by the host, whose
    speed can halve for a second at a time, and a slow rival would flatter the engine.
    """
    stream = cycle(items)

    def next_batch() -> object:
        return library.run(list(islice(stream, batch)))

    first = list(islice(stream, batch))
    alone = library.model_alone(first)
    # A first call chooses kernels, and allocates. Timing the model alone does that for a batch.
    library.run(first[:1] if alone else first)
    alone_ms = time_calls(_waited_for(alone), ALONE) if alone else []
    batches_ms = time_warm_calls(_waited_for(next_batch), ITEMS)
    alone_ms += time_warm_calls(_waited_for(alone), ALONE) if alone else []
    return LibrarySpeed(
        batch=batch,
        precision="fp32" if library.request.device == "cpu" else "fp16",
        items_per_second=1000 * batch / statistics.fmean(batches_ms),
        eager_ms=min(alone_ms, default=None),
    )


def _waited_for(work: Callable[[], object]) -> Callable[[], None]:
    def call() -> None:
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    return call
