"""Peak memory and time of `dvc repro` at one number of samples and at ten times as many.

    python benchmarks/scaling.py

The model is a tiny convolution whose output is as large as its input, so that the samples, and
not the model, are what would fill the memory. The targets are ratios of 1.3 and 11.
"""

import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from common import new_dvc_project
from graphs import graph, normal
from PIL import Image
from projects import environment_with

FEW, SIDE = 400, 128
MODEL = f"""(float[batch, 3, {SIDE}, {SIDE}] x) => (float[batch, 3, {SIDE}, {SIDE}] y) {{
    y = Conv<pads=[1, 1, 1, 1]>(x, w)
}}"""


def measure(kind: str, count: int) -> tuple[float, float]:
    """The largest resident size of any process, in MiB, and the seconds."""
    with tempfile.TemporaryDirectory() as scratch:
        project = new_dvc_project(Path(scratch, "project"), precisions=["tf32"], batch_sizes=[8])
        project.give(graph(MODEL, w=normal(3, 3, 3, 3)))
        pixels = np.random.default_rng(0).integers(256, size=(FEW, SIDE, SIDE, 3), dtype="u1")
        if kind == "images":
            (project.folder / "data/photos").mkdir()
            for number in range(count):
                Image.fromarray(pixels[number % FEW]).save(
                    project.folder / f"data/photos/{number}.bmp"
                )
            project.model(data="data/photos")
        else:
            project.give(x=np.broadcast_to(pixels[0].T / np.float32(255), (count, 3, SIDE, SIDE)))
        started = time.perf_counter()
        run = subprocess.Popen(
            ["dvc", "repro", "--quiet"],
            cwd=project.folder,
            env=environment_with(),
            stdout=subprocess.DEVNULL,
        )
        _, status, usage = os.wait4(run.pid, 0)
        if status:
            raise SystemExit(f"dvc repro failed on {count} {kind}")
        return usage.ru_maxrss / 1024, time.perf_counter() - started


def main() -> None:
    for kind in ("images", "arrays"):
        (memory, seconds), (more_memory, more_seconds) = (measure(kind, n) for n in (FEW, 10 * FEW))
        print(
            f"{kind}: {memory:.0f} to {more_memory:.0f} MiB ({more_memory / memory:.2f} times), "
            f"{seconds:.0f} to {more_seconds:.0f} s ({more_seconds / seconds:.2f} times)"
        )


if __name__ == "__main__":
    main()
