"""How near emulation's error is to the engine's, for PaddleOCR's three models in fp16.

    python benchmarks/emulation_error.py MODELS PHOTOS [det|rec|cls ...]

MODELS is a folder with the ONNX files of the `rapidocr` wheel. Each model is judged at batch 4 on
drawn text, and on PHOTOS, a folder of JPEG files, about which it is far less sure. For the photos
the limit is then set to three quarters of the error, so that repair has something to do. The target
is that emulation's relative error is within 1.5 times the engine's, either way. It needs a GPU, and
with none prints emulation's figures alone.
"""

import contextlib
import io
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path

import drawn_text
import numpy as np
from common import Project
from PIL import Image

from trtforge.core.config.limits import ERRORS

SHAPES = {"det": (16, 224, 224), "rec": (16, 48, 320), "cls": (48, 48, 192)}
TARGET = 1.5
REPAIR_S = 12


def samples(model: str, photos: Path | None) -> np.ndarray:
    count, height, width = SHAPES[model]
    if photos is None:
        is_page = model == "det"
        return (
            drawn_text.pages(count, width)
            if is_page
            else drawn_text.lines(count, width, model == "cls")
        )
    files = sorted(photos.glob("*.jpg"))[:count]
    images = [Image.open(file).convert("RGB").resize((width, height)) for file in files]
    return np.asarray(images, "f").transpose(0, 3, 1, 2) / 127.5 - 1


def show(project: Project, title: str) -> tuple[float, float]:
    """Print a cell's errors. Return its own, and emulation's as a multiple of that, or 0."""
    found = project.read("results/validation/net/fp16/4/validation.json")
    if not found["accuracy"]:
        raise RuntimeError(f"{title}: {found['reason']}")
    sides = {found["validated_on"]: found["accuracy"], "emulation beside it": found["emulation"]}
    share = found["shares"]["multiply_adds"].get("fp16", 0)
    lines = [
        f"{title}: {found['status']}, {len(found['repaired'])} layers kept, {share:.1%} in fp16"
    ]
    for name, accuracy in sides.items():
        for output in accuracy["outputs"].values() if accuracy else ():
            lines.append(
                f"  {name:20}" + "".join(f"{output[key] or np.nan:10.2e}" for key in ERRORS)
            )
    print(*lines, *(found["reason"] or "").splitlines(), sep="\n", file=sys.__stdout__, flush=True)
    own, beside = found["accuracy"]["relative_error"], found["emulation"]
    return own, beside["relative_error"] / own if beside else 0


def measure(model: str, models: Path, photos: Path | None) -> list[float]:
    title = f"{model} on {'photos' if photos else 'text'}"
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        checks = {"always_emulate": True, "runs_under_load": 1, "workaround_seconds": 0}
        project = Project(folder, validate=checks, lower={"repair": False})
        shutil.copyfile(next(models.glob(f"*_{model}_*.onnx")), project.folder / "data/net.onnx")
        error, ratio = show(project.give(x=samples(model, photos)).until("validate"), title)
        if not photos:
            return [ratio]
        wide = dict.fromkeys(ERRORS[1:], 0.5)
        project.model(accuracy={"relative_error": 0.75 * error, **wide})
        project.configure(lower={"repair_seconds": REPAIR_S}).until("validate", "validate")
        return [ratio, show(project, f"{title}, with repair")[1]]


def main(models: Path, photos: Path, names: list[str]) -> int:
    print(f"The columns are {', '.join(ERRORS)}.", flush=True)
    with ProcessPoolExecutor() as pool:
        cases = product((photos, None), names or SHAPES)
        runs = [pool.submit(measure, name, models, data) for data, name in cases]
    if not (ratios := [ratio for run in runs for ratio in run.result() if ratio]):
        print("No engine was run, so nothing is compared.")
        return 1
    print(
        f"Emulation's relative error is {min(ratios):.2f} to {max(ratios):.2f} times the engine's."
    )
    return int(not 1 / TARGET <= min(ratios) <= max(ratios) <= TARGET)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), sys.argv[3:]))
