"""The speed of the fp32 graph in ONNX Runtime on the CPU."""

from pathlib import Path

from trtforge.compiler.graph import files
from trtforge.compiler.graph.session import host_program
from trtforge.compiler.graph.widen import widened
from trtforge.core.config.timing import Benchmark
from trtforge.core.errors import GraphError
from trtforge.core.logs import log
from trtforge.core.records.graph import GraphSettings, PreparedInfo
from trtforge.core.samples import SampleSet
from trtforge.evaluate.benchmark.history import append
from trtforge.evaluate.benchmark.host import host_clock
from trtforge.evaluate.benchmark.statistics import Timing, summarize


class BaselineSettings(GraphSettings):
    """The timing method, and the CPU that the baseline is timed on."""

    method: Benchmark = Benchmark()
    cpu: str


def run(
    settings: BaselineSettings,
    model: str,
    batch: int,
    *,
    samples: Path,
    prepared: Path,
    history: Path,
    out: Path,
) -> None:
    """Write the timing at one batch size, or why there is none."""
    interface = PreparedInfo.load(prepared).interface
    timing = Timing(reason=interface.refusal(batch))
    if not timing.reason:
        try:
            graph = widened(files.load(prepared / files.MODEL))
            program = host_program(graph, interface, settings.onnxruntime_ops, optimize=True)
            rows = SampleSet(samples).batch(batch)
            runs = program.driver.time(rows, host_clock(settings.method)).runs_ms
            timing.end_to_end_ms = summarize(runs)
            timing.samples_per_second = 1000 * batch / timing.end_to_end_ms.mean
        except GraphError as error:
            timing.reason = str(error)
    timing.stamp()
    timing.save(out)
    append(history, f"{model} ONNX Runtime", batch, timing, f"CPU: {settings.cpu}")
    median = timing.end_to_end_ms and timing.end_to_end_ms.median
    log.info(f"{median:.3f} ms per batch on the CPU." if median else "Not timed.")
