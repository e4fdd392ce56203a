"""`auto` against the by-hand fp16 engine and torch.compile, in turns on one GPU.

    python benchmarks/speed.py FOLDER [--models NAME...] [--jobs 1]

The models are those of `speed_models.py`, by default its wide set. By hand is ModelOpt's AutoCast
at its defaults on the opset 20 export, in one static engine per batch size. The targets are a
geometric mean of 1.3 against by hand, with no cell slower, and of 1.15 against torch.compile, with
none under 0.95. With no GPU, the engines are built and nothing is timed. Jobs take turns on the
GPU, which leaves each search less time.
"""

import argparse
import itertools
import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import speed_models
import torch
from common import Project
from graph_replay import replay_ms
from speed_models import INPUTS, MODELS, WIDE

from trtforge.batching import join
from trtforge.benchmark.gpu import ROUNDS, TURN, time_on_gpu
from trtforge.engine import cuda
from trtforge.engine.build import build_safely
from trtforge.engine.engine import open_model
from trtforge.engine.lock import gpu_lock
from trtforge.engine.manifest import Manifest
from trtforge.engine.plan import Plan
from trtforge.engine.runner import Runner
from trtforge.graph import files
from trtforge.precision import modelopt
from trtforge.project import Cell
from trtforge.report.results import Results
from trtforge.report.text import headroom
from trtforge.samples import SampleSet
from trtforge.tensors import Arrays

Timer = Callable[[], float]
BY_HAND = Path("by hand.engine")
BATCHES = [1, 32]


def build_by_hand(manifest: Manifest, engine: Path) -> None:
    export = (Cell("net").export / files.MODEL).resolve()
    with modelopt.sandbox("AutoCast failed."):
        from modelopt.onnx.autocast import convert_to_mixed_precision

        converted = convert_to_mixed_precision(str(export), "fp16", keep_io_types=True)
    graph = files.save(converted, Path("by hand"))
    settings = Cell("net", "auto").settings("build").engine
    build_safely(graph, manifest.shapes, settings, True, engine)


def compiled(name: str, feed: Arrays) -> Timer:
    """Compiled for this one shape, and replayed as a CUDA graph."""
    torch.compiler.reset()
    model = torch.compile(getattr(speed_models, name)().cuda().half(), dynamic=False)
    inputs = [torch.from_numpy(array).cuda() for array in feed.values()]
    return replayed(lambda: model(*(x.half() if x.is_floating_point() else x for x in inputs)))


def replayed(run: Callable[[], Any]) -> Timer:
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        for _ in range(3):
            run()
        with torch.cuda.graph(graph):
            run()
    return lambda alive=run: replay_ms(graph)


def in_turns(cell: Cell, make_rival: Callable[[Manifest, Arrays], Timer]) -> list[float]:
    """Our time and the rival's, each the median of rounds in which they alternate."""
    manifest = Manifest.load(cell.engine)
    samples = SampleSet(cell.evaluation).first(cell.batch)
    feed = join(manifest.interface.inputs, samples, cell.batch)
    with gpu_lock(cuda.bus_id(), exclusive=False):
        timers = (
            timer(open_model(cell.engine, manifest).runners[0], feed),
            make_rival(manifest, feed),
        )
    with gpu_lock(cuda.bus_id(), exclusive=True):
        rounds = [[once() for once in timers] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def timer(runner: Runner, feed: Arrays) -> Timer:
    runner.run(feed)
    return lambda: statistics.median(time_on_gpu([runner], TURN).gpu_ms)


def by_hand(manifest: Manifest, feed: Arrays) -> Timer:
    return timer(Runner(Plan(BY_HAND.read_bytes(), manifest.settings.target.runtime)), feed)


class TimedProject(Project):
    build_seconds = 0.0

    def stage(self, name: str, *cell: Any) -> None:
        started = time.monotonic()
        super().stage(name, *cell)
        if name in ("search", "build"):
            self.build_seconds += time.monotonic() - started


def against_by_hand(folder: Path, name: str, batch: int) -> float:
    data = MODELS[name]
    project = TimedProject(folder, precisions=["auto"], batch_sizes=[batch], benchmark={})
    project.model(source=f"speed_models:{name}", data=f"speed_models:{data}", inputs=INPUTS[data])
    row, cell = project.run()["auto", batch], Cell("net", "auto", batch)
    print(f"{name} {batch}: {project.build_seconds:.0f} s to search and build {row['recipe']}")
    if row["status"] != "passed":
        raise SystemExit(f"Only an accurate engine counts: {row['reason']}")
    os.chdir(folder)
    build_by_hand(Manifest.load(cell.engine), BY_HAND)
    if row["validated_on"] != "engine":
        raise SystemExit("The engines are built, and there is no GPU to time them.")
    print(f"{name} {batch}: {headroom(Results.load(Path('reports')).results[0])}")
    return ratio(f"{name} {batch}: by hand", *in_turns(cell, by_hand))


def against_torch(folder: Path, name: str, batch: int) -> float:
    os.chdir(folder)
    times = in_turns(Cell("net", "auto", batch), lambda _, feed: compiled(name, feed))
    return ratio(f"{name} {batch}: torch.compile", *times)


def ratio(rival: str, ours: float, theirs: float) -> float:
    print(f"{rival} {theirs:.3f} ms, auto {ours:.3f} ms, {theirs / ours:.2f} times", flush=True)
    return theirs / ours


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=WIDE)
    parser.add_argument("--jobs", type=int, default=1)
    given = parser.parse_args()

    def in_every_cell(compare: Callable[[Path, str, int], float]) -> list[float]:
        with ProcessPoolExecutor(given.jobs, max_tasks_per_child=1) as pool:
            cells = [
                pool.submit(compare, given.folder.resolve() / f"{name}-{batch}", name, batch)
                for batch, name in itertools.product(BATCHES, given.models)
            ]
        ratios = [cell.result() for cell in cells]
        print(f"Geometric mean: {statistics.geometric_mean(ratios):.2f} times.", flush=True)
        return ratios

    hand, pytorch = map(in_every_cell, (against_by_hand, against_torch))
    means = statistics.geometric_mean(hand) >= 1.3 and statistics.geometric_mean(pytorch) >= 1.15
    return int(not (means and min(hand) >= 0.99 and min(pytorch) >= 0.95))


if __name__ == "__main__":
    sys.exit(main())
