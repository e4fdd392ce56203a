"""What the pipeline costs for each cell, on graphs so small that they cost nothing.

    python benchmarks/cells.py

The targets, on two cores: at 6 cells `trtforge run` has twice the speed of `dvc repro`; at 60 a
cell costs it no more than at 6; and with nothing to do at 60 it takes under 5 s.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from common import mlp, new_dvc_project, normal

PRECISIONS = ["fp32", "tf32", "fp16", "bf16", "int8"]
SIX, SIXTY = (1, PRECISIONS[::2], [1, 2]), (3, PRECISIONS, [1, 2, 4, 8])


def measure(command: str, size: tuple[int, list[str], list[int]]) -> tuple[float, float]:
    """The seconds that a cell costs from cold, and those of the slowest of three idle runs."""
    count, precisions, batch_sizes = size
    with tempfile.TemporaryDirectory() as folder:
        project = new_dvc_project(Path(folder, "project")).give(x=normal(20, 16))
        models = {}
        for seed in range(count):  # Equal models would share work.
            file = project.folder / f"data/net{seed}.onnx"
            file.write_bytes(mlp(seed).SerializeToString())
            models[f"net{seed}"] = {"source": f"data/{file.name}", "data": "data/samples.npz"}
        project.configure(models=models, precisions=precisions, batch_sizes=batch_sizes)
        run: Callable[..., object] = project.repro if command == "dvc repro" else project.fast

        def seconds() -> float:
            started = time.perf_counter()
            run(XDG_CACHE_HOME=f"{folder}/cache")
            return time.perf_counter() - started

        cells, first = count * len(precisions) * len(batch_sizes), seconds()
        idle = max(seconds() for _ in range(3))
    print(
        f"{command}, {cells} cells: {first:.0f} s, {first / cells:.2f} s each; idle {idle:.1f} s."
    )
    return first / cells, idle


def main() -> int:
    serial = measure("dvc repro", SIX)[0]
    few, (many, idle) = measure("trtforge run", SIX)[0], measure("trtforge run", SIXTY)
    print(f"`trtforge run` has {serial / few:.1f} times the speed of `dvc repro`.")
    return int(serial < 2 * few or many > few or idle >= 5)


if __name__ == "__main__":
    sys.exit(main())
