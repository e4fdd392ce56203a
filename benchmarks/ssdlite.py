"""SSDlite with its NMS at batch 8, with seeded weights: the whole program against eager PyTorch.

    python benchmarks/ssdlite.py FOLDER

Both take a batch on the host and give boxes on the host. PyTorch runs in fp32 and in fp16, and the
faster counts. The target is 3 times its speed. A second call reuses the first one's engine.
"""

import statistics
import sys
from pathlib import Path

import detectors
import torch
from common import Project, new_dvc_project

from trtforge import Engine
from trtforge.core.config.timing import Benchmark
from trtforge.evaluate.benchmark.host import time_calls

BATCH = 8
METHOD = Benchmark(duration_s=1.5, iterations=5)


def main(folder: Path) -> int:
    make = Project if (folder / "project").exists() else new_dvc_project
    project = make(folder / "project", batch_sizes=[BATCH], benchmark={"duration_s": 1.5})
    if not (folder / "net.onnx").exists():
        detectors.write("ssdlite", BATCH, folder, samples=24)
    project.model(source="../net.onnx", data="../samples.npz").fast("--redo", "benchmark")
    row = project.rows()["fp16", BATCH]
    if (row["status"], row["validated_on"]) != ("passed", "engine"):
        raise SystemExit(f"Only an engine that passed on a GPU counts: {row['reason']}")
    print("Parts:", [(part["runs_on"], round(part["ms"], 2)) for part in row["parts"]])
    return compare(project.folder / row["engine"])


def compare(built: Path) -> int:
    images, model = detectors.photos(BATCH), detectors.seeded("ssdlite").cuda()

    def eager_ms(half: bool) -> float:
        def run() -> object:
            with torch.inference_mode(), torch.autocast("cuda", enabled=half):
                return [{k: v.cpu() for k, v in each.items()} for each in model(images.cuda())]

        return statistics.median(time_calls(run, METHOD))

    with Engine.load(built) as engine:
        ours = statistics.median(time_calls(lambda: engine.run(images.numpy()), METHOD))
    theirs = min(map(eager_ms, (False, True)))
    print(f"The whole takes {ours:.1f} ms and PyTorch {theirs:.1f} ms: {theirs / ours:.1f} times.")
    return int(theirs < 3 * ours)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve()))
