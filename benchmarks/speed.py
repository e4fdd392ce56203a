"""`auto` against the by-hand fp16 engine and torch.compile, in turns on one GPU.

    python benchmarks/speed.py FOLDER [STEP...] [--models NAME...] [--jobs 1] [--seconds 150]

The steps are `export`, `rivals`, `search`, `engines` and `torch`, and by default all are done.
Their results are kept in FOLDER, so that they can be done in separate calls. The last two need a
GPU. Jobs share out the cores, so each search gets through fewer trials in its `seconds`.

The targets against by hand are geometric means: 1.2 over the convolutional models at batch 32, 1.4
over the wide set, and 1.25 over the models that are kept out of sight. No cell may be slower than
by hand or than the first release's recipe, beyond noise, nor have under 0.98 of torch.compile's
speed. A cell that fails is named, and misses the targets. Each cell's files in FOLDER have its
profiles. The models are in `speed_models.py`, and the rivals in `speed_rivals.py`.
"""

import argparse
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, wait
from functools import partial
from pathlib import Path
from typing import Any

import speed_rivals as rivals
from common import Project
from speed_models import CONVOLUTIONAL, MODELS, UNSEEN, WIDE, model_keys
from speed_rivals import BY_HAND, FIRST, FIRST_MODELS, TORCH

from trtforge import TrtforgeError
from trtforge.core import resources
from trtforge.core.batching import join
from trtforge.core.isolation import Isolated, isolated
from trtforge.core.samples import SampleSet
from trtforge.evaluate.benchmark.engine import find_card
from trtforge.evaluate.benchmark.gpu import ROUNDS, time_in_turns
from trtforge.evaluate.benchmark.limits import least_ms, time_shares
from trtforge.evaluate.benchmark.profile import profile_layers
from trtforge.evaluate.benchmark.statistics import NOISE
from trtforge.evaluate.validate.rebuilt import REBUILT, shipped_engine
from trtforge.evaluate.validate.verdict import Validation
from trtforge.project import Cell
from trtforge.runtime.backends.tensorrt import open_model
from trtforge.runtime.gpu import cuda
from trtforge.runtime.gpu.lock import Use, gpu_lock

CELLS = [Cell("net", "auto", batch) for batch in (32, 1)]
STEPS = ["export", "rivals", "search", "engines", "torch"]
# A rival, its models, their cells, the least geometric mean, and the least ratio of a cell.
TARGETS = [
    (BY_HAND, CONVOLUTIONAL, CELLS[:1], 1.2, 1 - NOISE),
    (BY_HAND, WIDE, CELLS, 1.4, 1 - NOISE),
    (BY_HAND, UNSEEN, CELLS, 1.25, 1 - NOISE),
    (FIRST, FIRST_MODELS, CELLS, 1, 1 - NOISE),
    (TORCH, WIDE, CELLS, 1.15, 0.98),
]


class Forking(Project):
    """Each stage gets a process, so that none inherits the threads of an export."""

    def stage(self, name: str, *cell: Any) -> None:
        isolated(name, Project.stage, self, name, *cell, quiet=False)


def export(name: str, seconds: float) -> None:
    batches = [cell.batch for cell in CELLS]
    project = Forking(".", precisions=["auto"], batch_sizes=batches, auto={"seconds": seconds})
    project.model(**model_keys(name))
    project.until("lower")


def search(cell: Cell) -> None:
    for stage in ("search", "build", "validate"):
        isolated(stage, cell.run, stage, quiet=False)


def against_engines(cell: Cell) -> None:
    compare(cell, "engines", partial(open_engines, cell))


def open_engines(cell: Cell, feed: Any) -> dict[str, Any]:
    built = [rival for rival in (BY_HAND, FIRST) if rivals.engine_file(rival, cell).exists()]
    return {rival: rivals.open_engine(rival, cell) for rival in built}


def against_torch(cell: Cell) -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(resources.cores())
    compare(cell, "torch", lambda feed: {TORCH: rivals.Compiled(Path.cwd().name, feed)})


def compare(cell: Cell, step: str, open_rivals: Callable[..., dict[str, Any]]) -> None:
    """Each time is the median of rounds in which all take turns, with the GPU to themselves."""
    found = Validation.load(cell.validation)
    if (found.status, found.validated_on) != ("passed", "engine"):
        raise TrtforgeError(f"Only an engine that passed on a GPU counts. {found.reason or ''}")
    feed = join(
        found.manifest.interface.inputs, SampleSet(cell.evaluation).first(cell.batch), cell.batch
    )
    # An engine that was repaired without TF32 cannot share a process with its rivals.
    apart = isolated("a rival", alone, open_rivals, feed) if found.manifest.environment else {}
    with gpu_lock(cuda.bus_id(), Use.LOAD):
        engine = shipped_engine(cell.engine, cell.validation / REBUILT)
        ours = open_model(engine, found.manifest).runners[0]
    runners = {"auto": ours} | ({} if apart else open_rivals(feed))
    with gpu_lock(cuda.bus_id(), Use.TIME):
        rounds = in_turns(runners, feed) | apart
        layers = profile_layers(ours, feed)
        kernels = runners[TORCH].kernels() if TORCH in runners else {}
    card, shares = find_card(), found.shares
    record = {
        "ms": {name: statistics.median(times) for name, times in rounds.items()},
        "rounds": rounds,
        "least_ms": least_ms(card, shares.work_of(cell.batch), shares.product_bytes),
        "time_share": time_shares(layers),
        "layers": [layer.model_dump() for layer in layers],
        "their_kernels": kernels,
    }
    Path(f"{step} {cell.batch}.json").write_text(json.dumps(record, indent=1))


def in_turns(runners: dict[str, Any], feed: Any) -> dict[str, list[float]]:
    for engine in (runners[name] for name in runners if name != TORCH):
        engine.run(feed)
    return dict(zip(runners, time_in_turns(list(runners.values()), ROUNDS), strict=True))


def alone(open_rivals: Callable[..., dict[str, Any]], feed: Any) -> dict[str, list[float]]:
    runners = open_rivals(feed)
    with gpu_lock(cuda.bus_id(), Use.TIME):
        return in_turns(runners, feed)


def in_project(folder: Path, work: Callable[..., None], *args: Any) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")  # Kernels are kept by the model's name.
    started = time.monotonic()
    what = f"{folder.name} {work.__name__} {getattr(args[0], 'batch', '')}".strip()
    try:
        work(*args)
    except TrtforgeError as error:
        print(f"{what} FAILED: {error}")
    print(f"{what}: {time.monotonic() - started:.0f} s")


def jobs_of(step: str, name: str, seconds: float) -> list[tuple[Any, ...]]:
    builders = [rivals.build_by_hand, *[rivals.build_first] * (name in FIRST_MODELS)]
    return {
        "export": [(export, name, seconds)],
        "rivals": [(build, CELLS) for build in builders],
        "search": [(search, cell) for cell in CELLS],
        "engines": [(against_engines, cell) for cell in CELLS],
        "torch": [(against_torch, cell) for cell in CELLS if name not in UNSEEN],
    }[step]


def side_by_side(jobs: list[tuple[Any, ...]], width: int) -> None:
    calls: list[Isolated[None]] = []
    for job in jobs:
        while len(running := [call for call in calls if not call.done()]) >= width:
            wait(running, return_when=FIRST_COMPLETED)
        calls.append(Isolated("a job", in_project, *job, quiet=False))
    for job, call in zip(jobs, calls, strict=True):
        if error := call.exception():
            print(f"{job[0].name} {job[1].__name__} FAILED: {error!r}")


def ratio(folder: Path, cell: Cell, rival: str) -> float:
    """Zero for a cell that was not timed."""
    file = folder / f"{'torch' if rival == TORCH else 'engines'} {cell.batch}.json"
    record = json.loads(file.read_text()) if file.exists() else {"ms": {}}
    if rival not in (ms := record["ms"]):
        print(f"{folder.name} {cell.batch}: NOT TIMED against {rival}")
        return 0
    limits = record["least_ms"].items()
    print(
        f"{folder.name} {cell.batch}: auto {ms['auto']:.3f} ms, {rival} {ms[rival]:.3f} ms,",
        f"{ms[rival] / ms['auto']:.2f} times;",
        *(f"{least / ms['auto']:.0%} of the limit by {bound};" for bound, least in limits),
    )
    return ms[rival] / ms["auto"]


def meets(folders: list[Path], rival: str, cells: list[Cell], mean: float, least: float) -> bool:
    ratios = [ratio(folder, cell, rival) for folder in folders for cell in reversed(cells)]
    if not (timed := list(filter(None, ratios))):
        return not ratios
    found = statistics.geometric_mean(timed)
    print(f"Against {rival}, the geometric mean of {len(timed)} cells is {found:.2f}.\n")
    return found >= mean and min(ratios) >= least


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("steps", nargs="*", default=STEPS)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[*WIDE, *UNSEEN])
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=150)
    given = parser.parse_args()
    os.environ[resources.CORES] = str(max(1, resources.cores() // given.jobs))
    sys.stdout.reconfigure(line_buffering=True)
    for step in given.steps:
        jobs = [
            (given.folder / name, *job)
            for name in given.models
            for job in jobs_of(step, name, given.seconds)
        ]
        side_by_side(jobs, given.jobs)
    met = [
        meets([given.folder / name for name in given.models if name in models], rival, *target)
        for rival, models, *target in TARGETS
    ]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
