"""An engine's speed on real samples."""

from pathlib import Path

from trtforge.core.config.fields import Settings
from trtforge.core.config.timing import Benchmark
from trtforge.core.errors import UnsupportedError
from trtforge.core.logs import log
from trtforge.core.records.hardware import Gpu
from trtforge.evaluate.benchmark.history import append
from trtforge.evaluate.benchmark.statistics import Timing
from trtforge.evaluate.validate.rebuilt import shipped_engine
from trtforge.runtime.manifest import ENGINE, Manifest


class BenchmarkSettings(Settings):
    """The timing method, and the GPU that engines are timed on."""

    method: Benchmark = Benchmark()
    gpu: Gpu | None = None


def run(
    settings: BenchmarkSettings,
    batch: int,
    *,
    samples: Path,
    engine: Path,
    rebuilt: Path,
    items: Path,
    history: Path,
    out: Path,
) -> None:
    """Write one cell's timing, or why there is none."""
    engine = shipped_engine(engine, rebuilt)
    manifest = Manifest.load(engine)
    refusal = manifest.unsupported or (
        settings.gpu and settings.gpu.lacks(manifest.built_precision)
    )
    if refusal or not settings.gpu:
        timing = Timing(reason=refusal or "There is no GPU to run the engine.")
    else:
        from trtforge.evaluate.benchmark.engine import time_engine

        job = engine, samples, batch, settings.method, settings.gpu, out
        raw = items if settings.method.items else None
        try:
            timing = time_engine(*job, raw)
        except UnsupportedError as error:
            timing = Timing(reason=str(error))
    timing.engine_sha256 = manifest.sha256.get(ENGINE)
    timing.stamp()
    timing.save(out)
    if settings.gpu:
        append(history, f"{manifest.model} {manifest.precision}", batch, timing, settings.gpu.name)
    log.info(f"{timing.latency_ms.median:.3f} ms per batch." if timing.latency_ms else "Not timed.")
