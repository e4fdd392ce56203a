"""Two default searches of one cell, with seeded random weights: their trials, times and winners.

    python benchmarks/search.py FOLDER [--model bert] [--batch 8] [--together]

The targets, on a GPU and 16 cores: 12 trials of BERT-base, under 180 s for a search, and winners
within 3% of each other when they are timed in turns. With `--together` the searches run at once,
on half of the cores each, and their trials are not counted: some are made only on idle cores.
"""

import argparse
import os
import shutil
import statistics
import sys
import time
from itertools import chain
from pathlib import Path

from common import Project
from speed_models import MODELS, model_keys

from trtforge.core import resources
from trtforge.core.batching import join
from trtforge.core.isolation import Isolated, isolated
from trtforge.core.samples import SampleSet
from trtforge.evaluate.benchmark.gpu import LOADS, ROUNDS, time_in_turns
from trtforge.evaluate.validate.verdict import Validation
from trtforge.project import Cell
from trtforge.runtime.backends.tensorrt import open_model
from trtforge.runtime.gpu import cuda
from trtforge.runtime.gpu.lock import Use, gpu_lock
from trtforge.runtime.manifest import Manifest


def export(folder: Path, name: str, batch: int) -> None:
    project = Project(folder, precisions=["auto"], batch_sizes=[batch]).model(**model_keys(name))
    if MODELS[name] == "tokens":
        project.model(data="speed_models:many_tokens")
    project.until("lower")


def search(folder: Path, cell: Cell, least_trials: int) -> bool:
    """Whether it meets the targets."""
    os.chdir(folder)
    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")  # Neither gets the other's kernels.
    started = time.monotonic()
    cell.run("search")
    seconds = time.monotonic() - started
    cell.run("build")
    cell.run("validate")
    found = Validation.load(cell.validation)
    for trial in found.trials:
        times = f"{trial.latency_ms} {trial.alternated_ms}"
        print(f"{trial.seconds:5.0f} s {trial.fate:12} {times} {trial.recipe}")
    timed = sum(trial.latency_ms is not None for trial in found.trials)
    print(f"{timed} trials were timed in {seconds:.0f} s. The winner {found.status}.")
    return timed >= least_trials and seconds < 180 and found.status == "passed"


def time_winners(folders: list[Path], cell: Cell) -> list[list[float]]:
    runners = []
    with gpu_lock(cuda.bus_id(), Use.TIME):
        for folder in folders:
            os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
            manifest = Manifest.load(folder / cell.engine)
            samples = SampleSet(folder / cell.evaluation).first(cell.batch)
            runners += open_model(folder / cell.engine, manifest).runners
            runners[-1].run(join(manifest.interface.inputs, samples, cell.batch))
        return time_in_turns(runners, ROUNDS // LOADS)


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--model", choices=MODELS, default="bert")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--together", action="store_true")
    given = parser.parse_args()
    cell, folders = Cell("net", "auto", given.batch), [given.folder / "1", given.folder / "2"]
    isolated("the export", export, folders[0], given.model, given.batch)
    shutil.copytree(*folders)
    if given.together:
        os.environ[resources.CORES] = str(max(1, resources.cores() // 2))
    least_trials = 0 if given.together else 12
    calls = (Isolated("a search", search, folder, cell, least_trials) for folder in folders)
    met = [call.result() for call in (list(calls) if given.together else calls)]
    loads = [isolated("TensorRT", time_winners, folders, cell) for _ in range(LOADS)]
    times = [statistics.median(chain(*own)) for own in zip(*loads, strict=True)]
    apart = max(times) / min(times) - 1
    print(f"The winners take {times[0]:.4f} and {times[1]:.4f} ms, {apart:.1%} apart.")
    return int(not all(met) or apart > 0.03)


if __name__ == "__main__":
    sys.exit(main())
