"""Timing what a caller gets, from raw items to answers, and each of its three steps alone."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import count, cycle, islice
from pathlib import Path
from typing import Any

from trtforge.core.batching import chunks, join
from trtforge.core.config.timing import Benchmark
from trtforge.core.errors import ExhaustedError, TrtforgeError
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.evaluate.benchmark.statistics import ItemRate
from trtforge.ingest.datasets.raw import read_raw
from trtforge.runtime.contexts import ContextPool, cores
from trtforge.serve.bundle import PREPROCESSING, open_task
from trtforge.serve.flow import Flow
from trtforge.serve.model import Model
from trtforge.serve.predictor import Predictor
from trtforge.tasks.item import Window

ALONE_SHARE = 1 / 4
# With no duration set, a stream runs for the shorter time, and then on to the longer one unless it
# has had so many batches that filling and draining its pipeline hardly count.
SHORT_STREAM_S, LONG_STREAM_S, STREAM_BATCHES = 0.3, 1.0, 100
KEPT_BATCHES, LEAST_KEPT = 4, 32  # Of items whose windows and outputs are held in memory.
CPU_SHARE = 2  # Of items that one thread decodes in a turn.


def time_items(
    contexts: ContextPool, batch: int, folder: Path | None, method: Benchmark, warnings: list[str]
) -> list[ItemRate]:
    """Nothing where the data is arrays. What goes wrong here is a warning, and fails no engine."""
    items, rates = list(read_raw(folder).values()) if folder else [], []
    if not (folder and items and (batch == 1 or contexts.interface.separable)):
        return []
    try:
        preprocessing = Preprocessing.load(folder / PREPROCESSING)
        model = Model(contexts, open_task(preprocessing, folder / PREPROCESSING))
        model.batch = min(model.batch, batch)
        model.use_gpu(decode=False)
        rates.append(_rate(model, items, method))
        if preprocessing.buckets:
            padded = Model(contexts, open_task(preprocessing.pinned("max"), folder / PREPROCESSING))
            padded.batch = model.batch
            rates[0].without_buckets = _whole_way(padded, items, method, rates[0].items_per_second)
        if preprocessing.kind == "image" and _decodes_on_gpu(model, items):
            rates.append(_rate(model, items, method))
    except ExhaustedError:
        raise
    except TrtforgeError as error:
        warnings.append(f"The way from items to answers could not be timed: {error}")
    return rates


def items_per_second(
    predictor: Predictor,
    items: Sequence[Any],
    seconds: float,
    least: int = 1,
    wanted: int = 0,
    most: int | None = None,
) -> float:
    """The rate of one stream that goes round the items, from its start to its last answer.

    It lasts for `seconds`, and for `least` items. Until it has had `wanted` items, it lasts for
    `LONG_STREAM_S` instead. It ends after `most` items in any case, since a predictor starts
    hundreds at once, and where they are slow the time is up long before they are answered.
    """
    started = time.perf_counter()

    def source() -> Iterator[Any]:
        for number, item in enumerate(islice(cycle(items), most)):
            length_s = seconds if number >= wanted else LONG_STREAM_S
            if number >= least and time.perf_counter() - started >= length_s:
                return
            yield item

    answered = sum(1 for _ in predictor.stream(source()))
    return answered / (time.perf_counter() - started)


def rate_alone(
    work: Callable[[Any], object], things: Sequence[Any], threads: int, seconds: float
) -> float:
    """Calls a second, with some threads going round the things."""
    turns, started = count(), time.perf_counter()

    def repeat(_: int) -> int:
        done = 0
        while (turn := next(turns)) < 1 or time.perf_counter() - started < seconds:
            work(things[turn % len(things)])
            done += 1
        return done

    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(repeat, range(threads))) / (time.perf_counter() - started)


def _decodes_on_gpu(model: Model, items: Sequence[Any]) -> bool:
    from trtforge.serve.jpeg_files import plain_jpeg

    try:
        if any(map(plain_jpeg, items)):
            model.decode_on_gpu()
    except TrtforgeError:  # Validation gives the reason.
        return False
    return bool(model.images and model.images.decodes_jpeg)


def _rate(model: Model, items: Sequence[Any], method: Benchmark) -> ItemRate:
    alone = _each_alone(model, items[: _kept(model)], _stream_seconds(method) * ALONE_SHARE)
    return ItemRate(
        items_per_second=_whole_way(model, items, method, min(alone.values())),
        decoded_on="gpu" if model.images and model.images.decodes_jpeg else "cpu",
        alone=alone,
        bottleneck=min(alone, key=alone.__getitem__),
    )


def _stream_seconds(method: Benchmark) -> float:
    return SHORT_STREAM_S if method.duration_s is None else method.duration_s


def _kept(model: Model) -> int:
    return max(LEAST_KEPT, KEPT_BATCHES * model.batch)


def _whole_way(model: Model, items: Sequence[Any], method: Benchmark, likely_rate: float) -> float:
    def most(seconds: float, least: int) -> int | None:
        """Whole batches for about this long. A duration that the user has set is never cut."""
        batches = math.ceil(max(least, likely_rate * seconds) / model.batch)
        return batches * model.batch if method.duration_s is None else None

    with Predictor(Flow(model, warns=False)) as predictor:
        # Time to open every context, and for each to meet every shape.
        least = len(items) if model.task.preprocessing.buckets else min(len(items), _kept(model))
        seconds = _stream_seconds(method)
        items_per_second(predictor, items, seconds * ALONE_SHARE, least, 0, most(seconds, least))
        wanted = STREAM_BATCHES * model.batch if method.duration_s is None else 0
        limit = most(LONG_STREAM_S, max(least, _kept(model), method.iterations))
        return items_per_second(predictor, items, seconds, method.iterations, wanted, limit)


def _each_alone(model: Model, items: Sequence[Any], seconds: float) -> dict[str, float]:
    def encode(item: Any) -> list[Window]:
        return model.encode(item, lambda _: None)

    def on_cpu(item: Any) -> list[Window]:
        return model.encode(item, lambda _: None, on_cpu=True)

    def best(work: Callable[[Any], object], things: Sequence[Any], threads: int) -> float:
        """Threads slow down work that holds the GIL."""
        return max(rate_alone(work, things, n, seconds / 2) for n in (1, threads))

    def prepare(batch: Sequence[Any]) -> None:
        files = [window for item in batch for window in encode(item) if not window.arrays]
        if model.images:
            for alike in _batches(model, files):
                model.images.prepare(alike, model.size_for(len(alike)))

    with ThreadPoolExecutor(cores()) as pool:
        encoded = list(pool.map(on_cpu, items))
    batches, width = _batches(model, [each for own in encoded for each in own]), model.width
    found = map(model.run, batches)
    outputs = {
        id(window): row
        for batch, rows in zip(batches, found, strict=True)
        for window, row in zip(batch, rows, strict=True)
    }
    answers = [([outputs[id(w)] for w in own], [w.about for w in own]) for own in encoded]
    on_gpu = bool(model.images and model.images.decodes_jpeg)
    # Every thread ends the share that it has begun, which for whole batches would take seconds.
    shares = list(chunks(items, model.batch if on_gpu else CPU_SHARE if model.images else 1))
    rate_alone(prepare, shares, width, seconds / 2)
    preparing = best(prepare, shares, width if on_gpu else cores())
    groups = list(chunks(answers, model.batch))
    if model.postprocessing and all(len(own) == 1 for own in encoded):
        answering = _gpu_answers_alone(model, batches[0], seconds)
    else:
        answering = best(model.answers, groups, cores()) * len(items) / len(groups)
    return {
        "preprocessing": preparing * len(items) / len(shares),
        "engine": _engine_alone(model, batches, seconds) * len(items) / len(batches),
        "postprocessing": answering,
    }


def _gpu_answers_alone(model: Model, windows: Sequence[Window], seconds: float) -> float:
    """Items a second, from one batch's outputs on the GPU to its answers on the host."""
    assert model.postprocessing
    postprocessing, contexts = model.postprocessing, model.contexts
    feed = join(model.ports, [window.arrays for window in windows], model.size_for(len(windows)))
    frames, min_scores = [window.about for window in windows], [None] * len(windows)
    with contexts.runner({name: array.shape for name, array in feed.items()}) as runner:
        runner.run(feed)

        def answer(_: object) -> None:
            with contexts.on_device():
                for make in postprocessing.after_launch(runner, frames, min_scores) or ():
                    make()

        return rate_alone(answer, [None], 1, seconds) * len(windows)


def _engine_alone(model: Model, batches: Sequence[Sequence[Window]], seconds: float) -> float:
    """Batches a second. What the GPU resizes or postprocesses needs no copy."""

    def in_place(windows: Sequence[Window]) -> None:
        size = model.size_for(len(windows))
        shapes = {n: model.ports[n].batched(a.shape, size) for n, a in windows[0].arrays.items()}
        with model.contexts.runner(shapes) as runner:
            runner.bind(shapes)
            runner.launch(transfers=False)
            if model.postprocessing:
                runner.stream.wait()
            else:
                driver = model.contexts.program.driver
                driver.finish(driver.collect(runner))

    work = in_place if model.images else model.run
    rate_alone(work, batches, model.width, seconds / 2)
    return rate_alone(work, batches, model.width, seconds)


def _batches(model: Model, windows: Sequence[Window]) -> list[list[Window]]:
    kinds = defaultdict(list)
    for window in windows:
        kinds[model.kind(window)].append(window)
    return [batch for alike in kinds.values() for batch in chunks(alike, model.batch)]
