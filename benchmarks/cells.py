"""What DVC and the stages cost for each cell, on graphs so small that they cost nothing.

    python benchmarks/cells.py

The target is a `dvc repro` with nothing to do in under 15 s at 60 cells, on two cores.
"""

import tempfile
import time
from pathlib import Path

from common import Project, mlp, new_dvc_project, normal

PRECISIONS = ["fp32", "tf32", "fp16", "bf16", "int8"]
SIZES = [(1, PRECISIONS[::2], [1, 2]), (3, PRECISIONS, [1, 2, 4, 8])]


def seconds(project: Project) -> float:
    started = time.perf_counter()
    project.repro()
    return time.perf_counter() - started


def main() -> None:
    for count, precisions, batch_sizes in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            project = new_dvc_project(Path(folder, "project")).give(mlp(), x=normal(20, 16))
            models = {f"net{n}": project.params["models"]["net"] for n in range(count)}
            project.configure(models=models, precisions=precisions, batch_sizes=batch_sizes)
            cells, first = count * len(precisions) * len(batch_sizes), seconds(project)
            idle = ", ".join(f"{seconds(project):.1f}" for _ in range(3))
            print(f"{cells} cells: {first:.0f} s, {first / cells:.1f} s each; then {idle} s.")


if __name__ == "__main__":
    main()
