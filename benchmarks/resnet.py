"""ResNet-18 at six precisions and batch 8, on labelled photos.

    python benchmarks/resnet.py FOLDER PHOTOS

PHOTOS holds EliSchwartz/imagenet-sample-images: one photo of each ImageNet class, in class order.
"""

import sys
from pathlib import Path

from common import new_dvc_project

PRECISIONS = ["fp32", "tf32", "fp16", "bf16", "int8", "fp8"]


def main(folder: Path, photos: Path) -> int:
    model = {"source": "timm:resnet18.a1_in1k", "data": "data/photos", "labels": "data/labels.csv"}
    project = new_dvc_project(folder, precisions=PRECISIONS, batch_sizes=[8])
    project.configure(
        models={"resnet18": model | {"calibration_data": "sample:photos"}},
        benchmark={"duration_s": 1},
    )
    (folder / "data/photos").symlink_to(photos)
    names = sorted(file.name for file in photos.glob("*.JPEG"))
    lines = (f'"{name}",{number}\n' for number, name in enumerate(names))
    (folder / "data/labels.csv").write_text("file,label\n" + "".join(lines))
    done = project.command("trtforge", "run")
    print(done.stdout)
    return done.returncode


if __name__ == "__main__":
    sys.exit(main(*(Path(word).resolve() for word in sys.argv[1:])))
