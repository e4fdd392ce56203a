"""The repository of `serving_speed.py`'s project, unchanged, on a real Triton server with a GPU.

    pip install --no-deps --target SITE nvidia-pytriton==0.7.0
    python benchmarks/serving_triton.py FOLDER IMAGES SITE [NAME=VALUE...]

The variables are the server's. Its PATH must lead to a Python with `trtforge-serving` and NumPy 1.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
from common import Project  # noqa: F401 - puts the tests' helpers on the path

import trtforge
from trtforge.runtime.manifest import Manifest

# isort: split
from served import like
from triton_server import ask, column, counts, prepare, serving

MODEL, AT_ONCE = "net_batch_32", 50


def main(folder: Path, images: Path, site: Path, variables: dict[str, str]) -> None:
    package, files = folder / "models/package", sorted(images.glob("*.JPEG"))
    bundle = package / "bundles" / MODEL
    ((name, port),) = Manifest.load(bundle).interface.inputs.items()
    arrays = np.random.default_rng(0).integers(256, size=(100, *port.shape)).astype(port.dtype)
    with trtforge.Engine.load(bundle) as engine, trtforge.Predictor.load(bundle) as predictor:
        (output,), answers = engine.output_names, predictor(files)
        outputs = [engine.run(each)[output].tolist() for each in arrays]
    jobs = {
        MODEL: ([{name: a} for a in arrays], outputs, lambda r: r.as_numpy(output).tolist()),
        f"{MODEL}_items": (
            [{"item": column(file.read_bytes())} for file in files],
            answers,
            lambda result: json.loads(result.as_numpy("answer")[0, 0]),
        ),
    }
    with serving(prepare(site), package / "triton", folder / "triton.log", **variables) as address:
        for model, (feeds, expected, read) in jobs.items():
            started, found = time.perf_counter(), []
            for start in range(0, len(feeds), AT_ONCE):
                found += map(read, ask(address, model, feeds[start : start + AT_ONCE]))
            same = sum(
                ours == like(theirs, 1e-9) for ours, theirs in zip(found, expected, strict=True)
            )
            print(
                "{}: {} requests in {} runs;".format(model, *counts(address, model)),
                f"{same} answers are those of Python's; {time.perf_counter() - started:.1f} s.",
            )


if __name__ == "__main__":
    main(
        *(Path(word).resolve() for word in sys.argv[1:4]),
        dict(w.split("=", 1) for w in sys.argv[4:]),
    )
