"""A bundle that the first release built, run by that release and by this one. It needs a GPU.

    python benchmarks/first_release.py FOLDER CHECKOUT [build] [run]

CHECKOUT is of commit ad36cf4. The bundle is ResNet-18's, at fp16 and batch 1. The targets: the
outputs are equal, and `Engine.run` on a host array is no slower.
"""

import os
import statistics
import sys
from pathlib import Path

import numpy as np
from cold_start import RESNET
from common import Project, command

import trtforge

BUNDLE = "models/package/bundles/resnet18_batch_1"
TURNS = 3
TIMING = """import sys, timeit, numpy, trtforge
engine = trtforge.Engine.load(sys.argv[1])
x = numpy.random.default_rng(0).standard_normal((1, 3, 224, 224), "f")
numpy.save(sys.argv[2], engine.run(x)[engine.output_names[0]])
print(1000 * numpy.median(timeit.repeat(lambda: engine.run(x), number=1, repeat=2000)))
"""


def succeed(*words: object, **options: object) -> str:
    if (done := command(*words, **options)).returncode:
        sys.exit(done.stdout[-4000:])
    return done.stdout


def build(folder: Path, first: dict[str, str]) -> None:
    succeed("trtforge", "init", folder, **first)
    sizes = {"calibration_samples": 4, "evaluation_samples": 16}
    Project(folder, models=RESNET, batch_sizes=[1], dataset=sizes)
    succeed("dvc", "repro", cwd=folder, **first)


def run(folder: Path, first: dict[str, str]) -> None:
    times = {"first": [], "this": []}
    for name, variables in [("first", first), ("this", {})] * TURNS:
        words = sys.executable, "-c", TIMING, folder / BUNDLE, folder / name
        times[name].append(float(succeed(*words, **variables).split()[-1]))
    for name, own in times.items():
        print(f"Engine.run of the {name} release: {statistics.median(own):.3f} ms, from {own}.")
    print("Equal outputs:", np.array_equal(*(np.load(folder / f"{name}.npy") for name in times)))
    from skimage.data import chelsea

    with trtforge.Predictor.load(folder / BUNDLE) as predictor:
        print("A cat, to Predictor:", predictor([chelsea()])[0][0])


if __name__ == "__main__":
    paths = f"{Path(sys.argv[2]).resolve() / 'src'}:{os.environ.get('PYTHONPATH', '')}"
    for part in sys.argv[3:] or ("build", "run"):
        {"build": build, "run": run}[part](Path(sys.argv[1]).resolve(), {"PYTHONPATH": paths})
