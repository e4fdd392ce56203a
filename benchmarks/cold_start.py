"""ResNet-18 from nothing to a package: fp32, fp16 and int8 at batch 1, 8 and 32, on 250 samples.

    python benchmarks/cold_start.py FOLDER [run] [repro] [first=CHECKOUT]

`run` is `trtforge run`, `repro` is `dvc repro`, and `first` is `dvc repro` with the first release,
from a checkout of commit ad36cf4. Each gets a new project and an empty cache. Their times are kept
in FOLDER, so that they can be measured in separate calls. The weights must be downloaded already.
The first release does not time the way from items to answers, so that is turned off in the others.

The targets, on a GPU and 16 cores: `run` under 120 s; `repro` at most 0.6 of `first`; and GPU times
under `run` within 5% of those under `repro`, where each engine has the machine to itself.
"""

import json
import os
import sys
import time
from pathlib import Path

from common import Project, command

RESNET = {"resnet18": {"source": "timm:resnet18.a1_in1k", "data": "sample:photos"}}
CELLS = {"precisions": ["fp32", "fp16", "int8"], "batch_sizes": [1, 8, 32]}


def measure(folder: Path, checkout: str) -> None:
    home = os.environ.get("HF_HOME") or str(Path.home() / ".cache/huggingface")
    own = {
        "XDG_CACHE_HOME": f"{folder}.cache",
        "CUDA_CACHE_PATH": f"{folder}.cuda",
        "HF_HOME": home,
    }
    if checkout:
        own["PYTHONPATH"] = f"{Path(checkout).resolve() / 'src'}:{os.environ.get('PYTHONPATH', '')}"
    if command("trtforge", "init", folder, **own).returncode:
        raise SystemExit(f"{folder} must be new.")
    method = {} if checkout else {"items": False}
    project = Project(folder, models=RESNET, benchmark=method, **CELLS)
    words = ("trtforge", "run") if folder.name == "run" else ("dvc", "repro")
    started = time.monotonic()
    with project.start(*words, **own) as run, Path(f"{folder}.log").open("w", buffering=1) as log:
        log.writelines(f"{time.monotonic() - started:6.1f} {line}" for line in run.stdout)
    if run.returncode:
        raise SystemExit(f"It failed. See {folder}.log.")
    Path(f"{folder}.seconds").write_text(f"{time.monotonic() - started:.1f}")


def main(folder: Path, *wanted: str) -> None:
    for name, _, checkout in (each.partition("=") for each in wanted):
        measure(folder / name, checkout)
    seconds = {file.stem: float(file.read_text()) for file in folder.glob("*.seconds")}
    print(seconds)
    if {"repro", "first"} <= seconds.keys():
        print(
            f"`dvc repro` takes {seconds['repro'] / seconds['first']:.2f} of the first release's."
        )
    if {"repro", "run"} <= seconds.keys():
        run, alone = (
            json.loads((folder / name / "reports/results.json").read_text())["results"]
            for name in ("run", "repro")
        )
        for ours, theirs in zip(run, alone, strict=True):
            times = [k for k in ("latency_ms", "end_to_end_ms") if ours[k]]
            ratios = {k: round(ours[k]["median"] / theirs[k]["median"], 3) for k in times}
            print(ours["precision"], ours["batch"], ours["status"], "run over repro:", ratios)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), *sys.argv[2:])
