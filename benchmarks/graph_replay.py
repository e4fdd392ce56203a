"""trtforge's GPU time against a bare CUDA graph replay of the same engine, made with PyTorch.

    python benchmarks/graph_replay.py      # in a project, after `dvc repro` on a GPU

The target is a ratio within 5% of 1 in every cell.
"""

import statistics
import sys
from pathlib import Path

import torch

from trtforge.core.batching import join
from trtforge.core.isolation import isolated
from trtforge.core.samples import SampleSet
from trtforge.project import Cell
from trtforge.project.current import current_results
from trtforge.report.results import Row
from trtforge.runtime.backends.tensorrt import open_model
from trtforge.runtime.manifest import Manifest

REPLAYS, ROUNDS = 100, 7


def bare_replay_ms(row: Row) -> float:
    folder = Path(row.engine or "").parent
    manifest = Manifest.load(folder)
    runner = open_model(folder, manifest).runners[0]
    samples = SampleSet(Cell(row.model).evaluation).first(row.batch)
    runner.run(manifest.interface.typed(join(manifest.interface.inputs, samples, row.batch)))
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph, stream=stream):
        runner.context.execute_async_v3(stream.cuda_stream)
    return statistics.median(replay_ms(graph) for _ in range(ROUNDS))


def replay_each(rows: list[Row]) -> list[float]:
    return [bare_replay_ms(row) for row in rows]


def replay_ms(graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(REPLAYS):
        graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / REPLAYS


def main() -> int:
    worst, rows = 0.0, current_results().results
    if not any(row.latency_ms for row in rows):
        raise SystemExit("The report has no timed engine.")
    for exact in (True, False):  # fp32 engines need a process of their own.
        timed = [row for row in rows if row.latency_ms and (row.precision == "fp32") == exact]
        for row, bare in zip(timed, isolated("TensorRT", replay_each, timed), strict=True):
            ours = row.latency_ms.median
            worst = max(worst, abs(ours / bare - 1))
            print(
                f"{row.model} {row.precision} {row.batch}: {ours:.4f} ms, bare {bare:.4f} ms, "
                f"ratio {ours / bare:.3f}"
            )
    print(f"The largest difference is {worst:.1%}.")
    return int(worst > 0.05)


if __name__ == "__main__":
    sys.exit(main())
