"""The time of a whole call on engines, and in eager PyTorch."""

import time
from collections.abc import Mapping
from itertools import islice
from typing import Any

from trtforge.core.config.timing import Benchmark
from trtforge.core.records.call import CallProgram
from trtforge.core.records.library import LibrarySpeed
from trtforge.evaluate.benchmark.statistics import summarize
from trtforge.evaluate.calls.records import CallTiming
from trtforge.ingest.calls.program import UserProgram, finish_gpu_work
from trtforge.serve.calls.engines import TorchEngine
from trtforge.serve.calls.modules import find_modules
from trtforge.serve.calls.replacement import put_engines

TYPE_NAMES = {"torch.float16": "fp16", "torch.bfloat16": "bf16"}


def time_call(
    user: UserProgram,
    program: CallProgram,
    engines: Mapping[str, TorchEngine],
    batch: int,
    method: Benchmark,
) -> CallTiming:
    """Time both on the same batches. Each round starts from the model's first state."""
    times: dict[bool, list[float]] = {True: [], False: []}
    items, until = 0, None
    while until is None or len(times[True]) < method.iterations or time.monotonic() < until:
        for on_engines, own in times.items():
            model = user.fresh_model()
            if on_engines:
                put_engines(model, program, engines, fallback=False)
            counts, spans = _round(user, model, batch, method.iterations + 1)
            # A first call may fill caches, and the first round opens execution contexts.
            skipped = 1 if spans[1:] else 0
            own += spans[skipped:] if until else []
        items += sum(counts[skipped:]) if until else 0
        until = until or time.monotonic() + (method.duration_s or 0)
    ours, theirs = summarize(times[True]), summarize(times[False])
    types = (str(p.dtype) for each in find_modules(user.model).values() for p in each.parameters())
    eager = LibrarySpeed(
        batch=batch,
        precision=TYPE_NAMES.get(next(types), "fp32"),
        items_per_second=1000 * items / sum(times[False]),
        eager_ms=theirs.median,
    )
    rate = 1000 * items / sum(times[True])
    return CallTiming(latency_ms=ours, samples_per_second=rate, eager=eager)


def _round(user: UserProgram, model: Any, batch: int, most: int) -> tuple[list[int], list[float]]:
    counts, spans = [], []
    for first, items in islice(user.batches(batch), most):
        user.seed(first)
        counts.append(len(items))
        finish_gpu_work()
        started = time.perf_counter()
        user.call(model, items)
        finish_gpu_work()
        spans.append(1000 * (time.perf_counter() - started))
    return counts, spans
