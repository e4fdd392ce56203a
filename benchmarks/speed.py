"""`auto` against the by-hand fp16 engine and torch.compile, in turns on one GPU.

    python benchmarks/speed.py FOLDER [--models NAME...] [--jobs 1]

The models are those of `speed_models.py`, by default its wide set. By hand is ModelOpt's AutoCast
at its defaults on the opset 20 export, in one static engine per batch size. The targets are a
geometric mean of 1.3 against by hand, with no cell slower, and of 1.15 against torch.compile, with
none under 0.95. With no GPU, the engines are built and nothing is timed. Jobs share out the cores,
so each search gets through fewer trials. A model that fails is named, and misses the targets.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import speed_models
import torch
from common import Project
from graph_replay import replay_ms
from speed_models import INPUTS, MODELS, WIDE

from trtforge import TrtforgeError, resources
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
BY_HAND = Path("by hand")
BATCHES = [1, 32]


def convert_by_hand() -> None:
    export = (Cell("net").export / files.MODEL).resolve()
    with modelopt.sandbox("AutoCast failed."):
        from modelopt.onnx.autocast import convert_to_mixed_precision

        converted = convert_to_mixed_precision(str(export), "fp16", keep_io_types=True)
    files.save(converted, BY_HAND)


def build_by_hand(cell: Cell) -> Path:
    engine, shapes = BY_HAND / f"{cell.batch}.engine", Manifest.load(cell.engine).shapes
    build_safely(BY_HAND / files.MODEL, shapes, cell.settings("build").engine, True, engine)
    return engine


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


def by_hand(engine: Path, manifest: Manifest, feed: Arrays) -> Timer:
    return timer(Runner(Plan(engine.read_bytes(), manifest.settings.target.runtime)), feed)


class TimedProject(Project):
    def stage(self, name: str, *cell: Any) -> None:
        started = time.monotonic()
        super().stage(name, *cell)
        if name == "search":
            print(f"{self.folder.name} {cell[-1]}: {time.monotonic() - started:.0f} s to search")


def against_by_hand(folder: Path, name: str) -> list[float]:
    data = MODELS[name]
    project = TimedProject(folder, precisions=["auto"], batch_sizes=BATCHES, benchmark={})
    project.model(source=f"speed_models:{name}", data=f"speed_models:{data}", inputs=INPUTS[data])
    project.run()
    os.chdir(folder)
    convert_by_hand()
    ratios = []
    for row in Results.load(Path("reports")).results:
        cell = Cell("net", "auto", row.batch)
        if row.status != "passed":
            raise TrtforgeError(f"Only an accurate engine counts: {row.reason}")
        print(f"{name} {row.batch}: {row.recipe} {headroom(row)}")
        rival = partial(by_hand, build_by_hand(cell))
        if row.validated_on == "engine":
            ratios.append(ratio(f"{name} {row.batch}: by hand", *in_turns(cell, rival)))
    return ratios


def against_torch(folder: Path, name: str) -> list[float]:
    os.chdir(folder)
    cells = (Cell("net", "auto", batch) for batch in BATCHES)
    return [
        ratio(
            f"{name} {cell.batch}: torch.compile", *in_turns(cell, lambda _, f: compiled(name, f))
        )
        for cell in cells
    ]


def ratio(rival: str, ours: float, theirs: float) -> float:
    print(f"{rival} {theirs:.3f} ms, auto {ours:.3f} ms, {theirs / ours:.2f} times", flush=True)
    return theirs / ours


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=WIDE)
    parser.add_argument("--jobs", type=int, default=1)
    given = parser.parse_args()

    os.environ[resources.CORES] = str(max(1, resources.cores() // given.jobs))

    def meets(compare: Callable[[Path, str], list[float]], mean: float, least: float) -> bool:
        with ProcessPoolExecutor(given.jobs, max_tasks_per_child=1) as pool:
            jobs = {n: pool.submit(compare, given.folder.resolve() / n, n) for n in given.models}
        failed = {name: job.exception() for name, job in jobs.items() if job.exception()}
        for name, error in failed.items():
            print(f"{name} FAILED, and is not in the mean: {error}")
        if not (ratios := [r for n, job in jobs.items() if n not in failed for r in job.result()]):
            raise SystemExit("Nothing was timed.")
        found = statistics.geometric_mean(ratios)
        print(f"Geometric mean of {len(ratios)} cells: {found:.2f} times.", flush=True)
        return not failed and found >= mean and min(ratios) >= least

    return int(not all([meets(against_by_hand, 1.3, 0.99), meets(against_torch, 1.15, 0.95)]))


if __name__ == "__main__":
    sys.exit(main())
