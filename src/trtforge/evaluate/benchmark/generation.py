"""Every timing of a model that generates, with the GPU to itself."""

import time
from pathlib import Path

from trtforge.core.config.timing import Benchmark
from trtforge.core.records.hardware import Gpu
from trtforge.core.samples import SampleSet
from trtforge.evaluate.benchmark.conditions import watching
from trtforge.evaluate.benchmark.generation_timing import first_batch, time_loop
from trtforge.evaluate.benchmark.statistics import Timing, summarize
from trtforge.evaluate.gpu_work import expected_gpu, on_gpu
from trtforge.runtime.generation.generator import Generator
from trtforge.runtime.gpu import cuda
from trtforge.runtime.gpu.lock import HANG_S, Use, gpu_lock
from trtforge.runtime.loaded import open_model
from trtforge.runtime.manifest import Manifest


def time_generator(
    engine: Path, samples: Path, batch: int, method: Benchmark, gpu: Gpu, out: Path
) -> Timing:
    """Load it in a process of its own, and time its whole loop on a batch of real samples."""
    target = Manifest.load(engine).settings.target
    return on_gpu(target, _measure, engine, samples, batch, method, gpu, out)


def _measure(
    engine: Path, samples: Path, batch: int, method: Benchmark, gpu: Gpu, out: Path
) -> Timing:
    manifest, name = Manifest.load(engine), expected_gpu(gpu)
    feed, seconds = first_batch(SampleSet(samples), batch)
    limit = HANG_S + method.warmup_ms / 1000 + method.duration_s + method.iterations
    with gpu_lock(cuda.bus_id(), Use.TIME, seconds=limit):
        free, started = cuda.free_bytes(), time.perf_counter()
        loaded = open_model(engine, manifest)
        loaded.run({name: feed[name] for name in manifest.interface.inputs})
        load_seconds, used = time.perf_counter() - started, free - cuda.free_bytes()
        assert isinstance(loaded.program, Generator)
        with watching(cuda.bus_id()) as conditions:
            runs, times = time_loop(loaded.program, feed, method, seconds)
    loaded.keep_kernels()
    times.save(out)
    latency, warnings = summarize(runs), conditions.warnings()
    if method.streams != [1] or method.cold_l2 or method.export_times:
        warnings.append("benchmark.streams, cold_l2 and export_times do not apply to a loop.")
    return Timing(
        gpu=name,
        latency_ms=latency,
        end_to_end_ms=latency,
        samples_per_second=1000 * batch / latency.mean,
        device_memory_bytes=used,
        load_seconds=load_seconds,
        conditions=conditions,
        warnings=warnings,
    )
