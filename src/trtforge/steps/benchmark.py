"""An engine's speed on real samples."""

import time
from pathlib import Path

from trtforge.batching import join
from trtforge.benchmark.conditions import watching
from trtforge.benchmark.gpu import time_on_gpu
from trtforge.benchmark.history import append
from trtforge.benchmark.host import time_calls
from trtforge.benchmark.profile import profile_layers
from trtforge.benchmark.statistics import Timing, summarize
from trtforge.benchmark.streams import sweep_streams
from trtforge.benchmark.trace import TIMES
from trtforge.config.params import Benchmark
from trtforge.config.settings import BenchmarkSettings
from trtforge.engine import cuda
from trtforge.engine.engine import Engine, open_runner
from trtforge.engine.lock import gpu_lock
from trtforge.engine.manifest import ENGINE, Manifest
from trtforge.errors import UnsupportedError
from trtforge.isolation import CrashError, isolated
from trtforge.samples import SampleSet

END_TO_END_SHARE = 1 / 3


def run(
    settings: BenchmarkSettings,
    batch: int,
    *,
    samples: Path,
    engine: Path,
    history: Path,
    out: Path,
) -> None:
    manifest = Manifest.load(engine)
    if manifest.unsupported or not settings.gpu:
        timing = Timing(reason=manifest.unsupported or "There is no GPU to run the engine.")
    else:
        try:
            timing = isolated("TensorRT", _measure, engine, samples, batch, settings.method, out)
        except (UnsupportedError, CrashError, cuda.CudaError) as error:
            timing = Timing(reason=str(error))
    timing.engine_sha256 = manifest.sha256.get(ENGINE)
    timing.save(out)
    if settings.gpu:
        append(history, f"{manifest.model} {manifest.precision}", batch, timing, settings.gpu.name)
    print(f"{timing.latency_ms.median:.3f} ms per batch." if timing.latency_ms else "Not timed.")


def _measure(engine: Path, samples: Path, batch: int, method: Benchmark, out: Path) -> Timing:
    manifest = Manifest.load(engine)
    interface = manifest.interface
    feed = interface.typed(join(interface.inputs, SampleSet(samples).first(batch), batch))
    with gpu_lock(cuda.bus_id(), exclusive=True):  # Another job's memory would count as ours.
        free, started = cuda.free_bytes(), time.perf_counter()
        runner = open_runner(engine, manifest)
        runner.run(feed)
        load_seconds, used = time.perf_counter() - started, free - cuda.free_bytes()
    served = Engine(runner, manifest)
    shorter = method.model_copy(update={"duration_s": method.duration_s * END_TO_END_SHARE})
    with gpu_lock(cuda.bus_id(), exclusive=True):
        with watching(cuda.bus_id()) as conditions:
            trace = time_on_gpu([runner], method)
        end_to_end = time_calls(lambda: served.run(feed), shorter)
        layers = profile_layers(runner, feed)
        streams = sweep_streams(runner, feed, batch, method)
    runner.plan.keep_kernels()
    if method.export_times:
        trace.export(out / TIMES)
    latency, warnings = summarize(trace.gpu_ms), trace.warnings() + conditions.warnings()
    if not runner.uses_graph:
        warnings.append("The engine cannot be captured as a CUDA graph, and was timed without one.")
    return Timing(
        latency_ms=latency,
        end_to_end_ms=summarize(end_to_end),
        samples_per_second=batch * latency.iterations / trace.seconds,
        device_memory_bytes=max(used, runner.device_bytes),
        load_seconds=load_seconds,
        streams=streams,
        conditions=conditions,
        layers=layers,
        warnings=warnings,
    )
