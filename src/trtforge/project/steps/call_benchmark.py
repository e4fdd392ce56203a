"""For a model with `call`: the time of the whole call on its engines, and in eager PyTorch."""

from pathlib import Path

from trtforge.core.config.timing import Benchmark
from trtforge.core.logs import log
from trtforge.core.records.call import MODULES, CallProgram, CallSettings
from trtforge.core.records.hardware import Gpu
from trtforge.evaluate.benchmark.history import append
from trtforge.evaluate.calls.records import CallTiming
from trtforge.evaluate.calls.timing import time_call
from trtforge.ingest.calls.program import UserProgram
from trtforge.runtime.gpu import cuda
from trtforge.runtime.gpu.lock import Use, gpu_lock
from trtforge.serve.calls.engines import TorchEngine


class CallBenchmarkSettings(CallSettings):
    """The timing method, and the GPU that the call is timed on."""

    method: Benchmark
    gpu: Gpu


def run(
    settings: CallBenchmarkSettings,
    model: str,
    precision: str,
    batch: int,
    *,
    rebuilt: Path,
    history: Path,
    out: Path,
) -> None:
    """Write the timing of a cell that passed. Tracing would slow the call, so none is done."""
    if not (rebuilt / CallProgram.FILE).exists():
        return CallTiming(reason="The cell did not pass.").save(out)
    program, user = CallProgram.load(rebuilt), UserProgram(settings)
    with gpu_lock(cuda.bus_id(), Use.TIME):
        engines = {n: TorchEngine.load(rebuilt / MODULES / n, "cuda") for n in program.engines}
        timing = time_call(user, program, engines, batch, settings.method)
    timing.gpu = settings.gpu.name
    timing.stamp()
    timing.save(out)
    append(history, f"{model} {precision.lower()}", batch, timing, settings.gpu.name)
    log.info(f"{timing.latency_ms.median:.3f} ms per call." if timing.latency_ms else "Not timed.")
