"""Every timing of one engine, with the GPU to itself."""

import statistics
import time
from contextlib import suppress
from pathlib import Path

from trtforge.core.batching import join
from trtforge.core.config.timing import Benchmark
from trtforge.core.records.hardware import Gpu
from trtforge.core.samples import SampleSet
from trtforge.core.tensors import Arrays
from trtforge.evaluate.benchmark.conditions import watching
from trtforge.evaluate.benchmark.gpu import LOADS, TURN, time_on_gpu
from trtforge.evaluate.benchmark.host import time_calls
from trtforge.evaluate.benchmark.items import time_items
from trtforge.evaluate.benchmark.profile import profile_layers
from trtforge.evaluate.benchmark.program import time_program
from trtforge.evaluate.benchmark.statistics import Card, Timing, summarize
from trtforge.evaluate.benchmark.stopping import LATENCY, shortened
from trtforge.evaluate.benchmark.streams import sweep_streams
from trtforge.evaluate.benchmark.trace import TIMES
from trtforge.evaluate.gpu_work import expected_gpu, on_gpu
from trtforge.runtime.backends.tensorrt import open_model
from trtforge.runtime.contexts import ContextPool
from trtforge.runtime.engine import Engine
from trtforge.runtime.gpu import cuda
from trtforge.runtime.gpu.lock import HANG_S, Use, gpu_lock
from trtforge.runtime.manifest import Manifest

END_TO_END_SHARE = 1 / 3
NO_GRAPH = "The engine cannot be captured as a CUDA graph, so it runs layer by layer."
ONE_LOAD = "The GPU has no room to load the engine again, so `median_interval` is of one load."


def time_engine(
    engine: Path,
    samples: Path,
    batch: int,
    method: Benchmark,
    gpu: Gpu,
    out: Path,
    items: Path | None = None,
) -> Timing:
    """Load the engine in a process of its own, and time it on a batch of real samples."""
    target = Manifest.load(engine).settings.target
    return on_gpu(target, _measure, engine, samples, batch, method, gpu, out, items)


def _measure(
    engine: Path,
    samples: Path,
    batch: int,
    method: Benchmark,
    gpu: Gpu,
    out: Path,
    items: Path | None,
) -> Timing:
    manifest, name = Manifest.load(engine), expected_gpu(gpu)
    interface = manifest.interface
    rows = SampleSet(samples).batch(batch)
    feed = interface.typed(join(interface.inputs, [row.arrays for row in rows]))
    shorter = shortened(method, END_TO_END_SHARE)
    each_run_s = method.warmup_ms / 1000 + (method.duration_s or LATENCY.most_s) + method.iterations
    seconds = HANG_S + each_run_s * (7 + LOADS + len(method.streams))
    # From before the load, because another job's memory would count as ours.
    with gpu_lock(cuda.bus_id(), Use.TIME, seconds=seconds):
        free, started = cuda.free_bytes(), time.perf_counter()
        loaded = open_model(engine, manifest)
        loaded.run(feed)
        load_seconds, used = time.perf_counter() - started, free - cuda.free_bytes()
        served = Engine(contexts := ContextPool(loaded, manifest.batch_range))
        given = {name: feed[name] for name in interface.given}
        if not (runner := loaded.exposed):
            timing = time_program(loaded, rows, method)
            if not timing.driver_figures:  # A driver that has its own decides how long a run is.
                timing.end_to_end_ms = summarize(time_calls(lambda: served.run(given), shorter))
                timing.item_rates = time_items(contexts, batch, items, shorter, timing.warnings)
            timing.gpu, timing.load_seconds = name, load_seconds
            timing.device_memory_bytes = max(used, sum(r.device_bytes for r in loaded.runners))
            loaded.keep_kernels()
            return timing
        with watching(cuda.bus_id()) as conditions:
            trace = time_on_gpu([runner], method)
        end_to_end = time_calls(lambda: served.run(given), shorter)
        layers = profile_layers(runner, feed)
        streams = sweep_streams(runner, feed, batch, method)
        used, warnings = max(used, runner.device_bytes), trace.warnings() + conditions.warnings()
        if not runner.launcher.uses_graph:
            warnings.append(NO_GRAPH)
        if cuda.free_bytes() > LOADS * used:
            others = _medians_of_other_loads(engine, manifest, feed, method)
        else:
            others, warnings = [], [*warnings, ONE_LOAD]
        item_rates = time_items(contexts, batch, items, shorter, warnings)
    runner.plan.keep_kernels()
    if method.export_times:
        trace.export(out / TIMES)
    latency = summarize(trace.gpu_ms, others)
    return Timing(
        gpu=name,
        card=find_card(),
        latency_ms=latency,
        end_to_end_ms=summarize(end_to_end),
        samples_per_second=batch * latency.iterations / trace.seconds,
        device_memory_bytes=used,
        load_seconds=load_seconds,
        streams=streams,
        conditions=conditions,
        item_rates=item_rates,
        layers=layers,
        warnings=warnings,
    )


def _medians_of_other_loads(
    engine: Path, manifest: Manifest, feed: Arrays, method: Benchmark
) -> list[float]:
    """All are loaded at once, so that none takes the place in memory that another had."""
    brief = TURN.model_copy(update={"cold_l2": method.cold_l2})
    loads = [open_model(engine, manifest) for _ in range(LOADS - 1)]
    for loaded in loads:
        loaded.run(feed)
    return [statistics.median(time_on_gpu(loaded.runners, brief).gpu_ms) for loaded in loads]


def find_card() -> Card | None:
    """What sets the GPU's limits. None where the driver does not say."""
    with suppress(cuda.CudaError):
        return Card(
            compute_capability=cuda.find_gpu().compute_capability,
            multiprocessors=cuda.attribute("MULTIPROCESSOR_COUNT"),
            clock_khz=cuda.attribute("CLOCK_RATE"),
            memory_clock_khz=cuda.attribute("MEMORY_CLOCK_RATE"),
            memory_bus_bits=cuda.attribute("GLOBAL_MEMORY_BUS_WIDTH"),
            l2_bytes=cuda.l2_bytes(),
        )
    return None
