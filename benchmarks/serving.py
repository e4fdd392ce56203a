"""Streams, host-to-host speed and repeatability of a project's recommended engines at batch 1.

    python benchmarks/serving.py      # in a project, after `dvc repro` on a GPU

The targets: the best stream count gives twice one stream's throughput (ResNet-50);
`trtforge.Engine` has 1.5 times the speed of Polygraphy's TrtRunner (ResNet-18); and two
benchmarks of one engine agree within 2%.
"""

import statistics
from pathlib import Path

import polygraphy.config

from trtforge import Engine
from trtforge.core.batching import join
from trtforge.core.config.timing import Benchmark
from trtforge.core.isolation import isolated
from trtforge.core.samples import SampleSet
from trtforge.evaluate.benchmark.gpu import time_on_gpu
from trtforge.evaluate.benchmark.host import time_calls
from trtforge.evaluate.benchmark.streams import sweep_streams
from trtforge.project import Cell
from trtforge.project.current import current_results
from trtforge.report.results import Row
from trtforge.runtime.backends.tensorrt import open_model
from trtforge.runtime.manifest import Manifest

METHOD = Benchmark(duration_s=1, streams=[2, 3, 4, 6, 8])


def measure(row: Row) -> None:
    folder = Path(row.engine or "").parent
    manifest = Manifest.load(folder)
    samples = SampleSet(Cell(row.model).evaluation).first(1)
    feed = manifest.interface.typed(join(manifest.interface.inputs, samples, 1))
    runner = open_model(folder, manifest).runners[0]
    runner.run(feed)
    trace = time_on_gpu([runner], Benchmark())
    alone = len(trace.gpu_ms) / trace.seconds
    best = max(sweep_streams(runner, feed, 1, METHOD), key=lambda each: each.samples_per_second)

    polygraphy.config.USE_TENSORRT_RTX = runner.plan.tensorrt.is_rtx
    from polygraphy.backend.trt import TrtRunner

    with Engine.load(folder) as engine, TrtRunner(runner.plan.new_context()) as theirs:
        calls = (lambda: engine.run(feed), lambda: theirs.infer(feed))
        ours_ms, theirs_ms = (statistics.median(time_calls(call, METHOD)) for call in calls)
    again = statistics.median(trace.gpu_ms) / (row.latency_ms.median if row.latency_ms else 0)
    print(
        f"{row.model} {row.precision}: {best.streams} streams give "
        f"{best.samples_per_second / alone:.2f} times one; host to host {ours_ms:.3f} ms, "
        f"{theirs_ms / ours_ms:.2f} times TrtRunner's speed; a second benchmark differs by "
        f"{abs(again - 1):.1%}."
    )


if __name__ == "__main__":
    rows = [r for r in current_results().results if r.recommended and r.latency_ms and r.batch == 1]
    if not rows:
        raise SystemExit("The report has no timed engine at batch size 1.")
    for each in rows:
        isolated("TensorRT", measure, each)  # An fp32 engine needs a process of its own.
