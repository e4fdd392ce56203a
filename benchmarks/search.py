"""How many trials a default search of BERT-base gets through, with seeded random weights.

    python benchmarks/search.py FOLDER [BATCH]

The target is 12, on a GPU and 16 cores.
"""

import os
import sys
from pathlib import Path

from common import new_dvc_project
from speed_models import INPUTS


def main(folder: str, batch: str = "8") -> int:
    project = new_dvc_project(folder, precisions=["auto"], batch_sizes=[int(batch)])
    project.model(
        source="speed_models:bert", data="speed_models:many_tokens", inputs=INPUTS["tokens"]
    )
    path = f"{Path(__file__).resolve().parent}:{os.environ.get('PYTHONPATH', '')}"
    with project.start("trtforge", "run", PYTHONPATH=path) as run:
        for line in run.stdout:
            print(line, end="", flush=True)
    trials = project.rows()["auto", int(batch)]["trials"]
    for trial in trials:
        print(
            f"{trial['seconds']:5.0f} s {trial['fate']:12} {trial['latency_ms']} {trial['recipe']}"
        )
    timed = sum(trial["latency_ms"] is not None for trial in trials)
    print(f"{timed} trials were built, validated and timed.")
    return int(timed < 12)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
