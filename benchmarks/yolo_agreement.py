"""How closely trtforge follows Ultralytics' `predict` and `val`, for each task and form of export.

    python benchmarks/yolo_agreement.py PHOTOS FOLDER yolo11n yolo11n-seg:pt,nms yolo26n-pose:e2e

Each model is seeded, and its labels are its own jittered predictions on crops of the photos. With
`--epochs` it is trained on drawn shapes instead. The answers are those of the fp32 graph. With
`--bundles` every stage runs, and they are those of the bundle on the CPU.
"""

import argparse
import contextlib
import shutil
from pathlib import Path

import numpy as np
from common import Project
from PIL import Image, ImageDraw
from scipy.ndimage import maximum_filter, minimum_filter
from seeded_yolo import seeded

from trtforge import Predictor
from trtforge.compiler.graph import files
from trtforge.compiler.graph.session import Session
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.core.samples import SampleSet
from trtforge.tasks import task_class
from trtforge.tasks.instances import run_lengths
from trtforge.tasks.skill import stacked

FORMS = {
    "pt": None,
    "static": {},
    "dynamic": {"dynamic": True},
    "nms": {"nms": True},
    "dynamic-nms": {"dynamic": True, "nms": True, "batch": 2},
    "e2e": {"nms": False},
}
# `val` rounds an image's scaled sides up, and `predict` to the nearest. These need no rounding.
SIZES = ((320, 240), (240, 320), (400, 400), (480, 180), (200, 400), (80, 60), (440, 330))
THEIR_SCORES = {
    "map": "mAP50-95(B)", "mask_map": "mAP50-95(M)", "pose_map": "mAP50-95(P)",
    "top1": "accuracy_top1",
}  # fmt: skip
CLASSES, IMAGES, TRAINING_IMAGES = 3, 28, 210


def library(file, task=None):
    import ultralytics

    return ultralytics.RTDETR(file) if "rtdetr" in file.name else ultralytics.YOLO(file, task)


def checkpoint_of(name, root):
    """Ultralytics reads a path with yolov5n.pt in it as another, which it tries to download."""
    return root / f"{name}-own.pt"


def crops(photos, folder, count):
    folder.mkdir(parents=True)
    for number in range(count):
        size = SIZES[number % len(SIZES)]
        Image.open(photos[number % len(photos)]).convert("RGB").resize(size).save(
            folder / f"{number:03}.png"
        )
    return sorted(folder.iterdir())


def label_lines(result, random):
    """Most of the objects, each moved a little and cut at the edge. A rotated box cannot be."""
    for at in range(len(result)):
        found = result[at]
        own = found.boxes if found.obb is None else found.obb
        corners = own.xyxyn.numpy() if found.obb is None else own.xyxyxyxyn.numpy()
        is_at_edge = corners.min() < 0.02 or corners.max() > 0.98
        if random.random() < 0.2 or (is_at_edge and found.obb is not None):
            continue
        shift = random.normal(0, 0.03, 2) * np.ptp(corners.reshape(-1, 2), axis=0)
        if found.obb is not None:
            values = corners[0] + shift
        elif found.masks is not None:
            if len(values := (found.masks.xyn[0] + shift / 3).clip(0, 1)) < 3:
                continue
        else:
            low, high = (corners.reshape(2, 2) + shift).clip(0, 1)
            values = np.append((low + high) / 2, high - low)
        if found.keypoints is not None:
            points = found.keypoints.xyn[0].numpy() + shift * random.normal(1, 2, (17, 2))
            visible = ((points > 0.02) & (points < 0.98)).all(1, keepdims=True)
            values = np.append(values, np.hstack([points * visible, 2 * visible]))
        yield " ".join(map(str, [int(own.cls), *np.ravel(values).round(6)]))


def write_yaml(root, task):
    names = [f"kind {number}" for number in range(CLASSES)]
    shape = "kpt_shape: [17, 3]\n" if task == "pose" else ""
    (file := root / "data.yaml").write_text(
        f"train: images/train\nval: images/val\nnames: {names}\n{shape}"
    )
    return file


def seeded_model(name, photos, root, size):
    """Returns the checkpoint and its data."""
    images = crops(photos, root / "images/val", IMAGES)
    crops(photos[::-1], root / "images/train", 8)
    checkpoint = seeded(name, size, images[::2], checkpoint_of(name, root), CLASSES, objects=6)
    model, random = library(checkpoint), np.random.default_rng(0)
    results = [model.predict(file, rect=False, verbose=False)[0] for file in images]
    if model.task == "classify":
        for number, (file, result) in enumerate(zip(images, results, strict=True)):
            for split in ("train", "val"):
                label = result.probs.top1 if number % 4 else number % CLASSES
                (folder := root / f"classes/{split}/kind {label}").mkdir(
                    parents=True, exist_ok=True
                )
                shutil.copy(file, folder)
        return checkpoint, root / "classes"
    (root / "labels/val").mkdir(parents=True)
    for file, result in zip(images, results, strict=True):
        (root / f"labels/val/{file.stem}.txt").write_text("\n".join(label_lines(result, random)))
    return checkpoint, write_yaml(root, model.task)


def trained_model(name, root, size, epochs):
    """A detector or a segmenter of triangles, squares and hexagons."""
    import ultralytics

    random = np.random.default_rng(0)
    for split, count in (("train", TRAINING_IMAGES), ("val", 2 * IMAGES)):
        for part in ("images", "labels"):
            (root / part / split).mkdir(parents=True)
        for number in range(count):
            sides, lines = np.array(SIZES[number % len(SIZES)]), []
            image = Image.new("RGB", tuple(sides), tuple(random.integers(90, size=3).tolist()))
            for place in random.permutation([0.25, 0.75])[: random.integers(1, 3)]:
                kind, turn = random.integers(CLASSES), random.uniform(0, 6)
                angles = turn + np.linspace(0, 2 * np.pi, (3, 4, 6)[kind], endpoint=False)
                centre = np.where(sides == sides.max(), place, 0.5) * sides
                radius = random.uniform(0.11, 0.18) * sides.max()
                points = centre + radius * np.column_stack([np.cos(angles), np.sin(angles)])
                colour = random.integers(80, 140, 3) + 115 * np.eye(3, dtype=int)[kind]
                ImageDraw.Draw(image).polygon(points.ravel().tolist(), tuple(colour.tolist()))
                lines.append(" ".join(map(str, [kind, *(points / sides).ravel().round(6)])))
            image.save(root / f"images/{split}/{number:03}.png")
            (root / f"labels/{split}/{number:03}.txt").write_text("\n".join(lines))
    model, data = ultralytics.YOLO(f"{name}.yaml"), write_yaml(root, None)
    plain = {"mosaic": 0, "hsv_h": 0, "plots": False, "val": False, "amp": False, "workers": 0}
    quick = {"batch": 8, "nbs": 8, "optimizer": "AdamW", "lr0": 0.002, "warmup_epochs": 0}
    model.train(data=data, imgsz=size, epochs=epochs, project=root, **plain, **quick)
    return Path(shutil.copy(model.trainer.last, checkpoint_of(name, root))), data


def their_objects(result):
    if result.probs is not None:
        return [{"label": result.names[result.probs.top1], "score": float(result.probs.top1conf)}]
    found, entries = result.boxes if result.obb is None else result.obb, []
    for at in range(len(result)):
        entry = {"label": result.names[int(found.cls[at])], "score": float(found.conf[at])}
        if result.obb is not None:
            entry["corners"] = found.xyxyxyxy[at].numpy()
        else:
            entry["box"] = found.xyxy[at].numpy().clip(0, result.orig_shape[::-1] * 2)
        if result.keypoints is not None:
            entry["keypoints"] = result.keypoints.data[at].numpy()
        if result.masks is not None:
            entry["mask"] = result.masks.data[at].numpy() > 0
        entries.append(entry)
    return entries


def is_within_a_pixel(ours, theirs):
    """A mask may differ only in pixels that touch its edge."""
    if ours["label"] != theirs["label"] or abs(ours["score"] - theirs["score"]) > 0.01:
        return False
    keys = {"box", "corners", "keypoints"} & theirs.keys()
    if any(abs(ours[key] - theirs[key]).max() > 1 for key in keys):
        return False
    if (mask := theirs.get("mask")) is None:
        return True
    is_on_edge = maximum_filter(mask, 3) != minimum_filter(mask, 3)
    return not ((run_lengths.decode(ours["mask"]) != mask) & ~is_on_edge).any()


def ours(project, images, bundles):
    """The answers to the images, and the scores on the labels."""
    if bundles:
        project.until("package")
        (row,) = project.rows().values()
        assert not project.results()["models"]["net"]["parity"]["unchecked"]
        bundle = project.folder / "models/package/bundles/net_batch_4"
        with Predictor.load(bundle, device="cpu") as predictor:
            return predictor(images), {k: each["reference"] for k, each in row["scores"].items()}
    project.until("export").stage("dataset", "net")
    dataset, graph = project.folder / "models/dataset/net", project.folder / "models/export/net"
    preprocessing = Preprocessing.load(dataset / "preprocessing")
    task = task_class(preprocessing.task)(preprocessing)
    run = Session(files.load(graph / files.MODEL))
    windows = [task.encode(image, print)[0] for image in images]
    answers = [task.answers([[run(w.arrays)]], [[w.about]])[0] for w in windows]
    samples = SampleSet(dataset / project.read("dataset/net/dataset.json")["sets"][0])
    tallies = [task.tally_outputs([run(s.arrays)], [s.about], s.label) for s in samples]
    return answers, task.score(stacked(tallies))


def measure(checkpoint, data, form, arguments):
    folder, task = checkpoint.parent / form, library(checkpoint).task
    shutil.rmtree(folder, ignore_errors=True)
    project = Project(folder, package={"allow_emulated": True}, precisions=[arguments.precision])
    source = Path(shutil.copy(checkpoint, folder / "data"))
    if FORMS[form] is not None:
        source = Path(library(source).export(format="onnx", **FORMS[form]))
    project.model(source=str(source), data=str(data))
    images = sorted((checkpoint.parent / "images/val").iterdir())
    answers, scores = ours(project, images, arguments.bundles)
    model, batch = library(source, task), (FORMS[form] or {}).get("batch", 1)
    options = {"imgsz": arguments.size, "verbose": False}
    for rect in (False, True) if form == "pt" and task != "classify" else (True,):
        results = (
            model.predict([file] * batch, rect=rect, retina_masks=True, **options)[0]
            for file in images
        )
        found = [
            any(is_within_a_pixel(entry, each) for entry in own)
            for own, result in zip(answers, results, strict=True)
            for each in their_objects(result)
        ]
        with contextlib.chdir(folder):
            options_of_val = {"rect": rect, "batch": batch, "workers": 0, "plots": False}
            theirs = model.val(data=data, **options_of_val, **options).results_dict
        pairs = (
            f"{name} {scores[name]:.4f} against {theirs[f'metrics/{key}']:.4f}"
            for name, key in THEIR_SCORES.items()
            if name in scores
        )
        print(
            f"{checkpoint.parent.name} {form}{'' if rect else ', rect=False'}: {sum(found)} of "
            f"{len(found)} within a pixel ({np.mean(found):.1%}); {', '.join(pairs)}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="A folder of JPEG files.")
    parser.add_argument("folder", type=Path, help="Its models are used again if they are there.")
    parser.add_argument("models", nargs="+", help=f"NAME, or NAME:FORMS of {', '.join(FORMS)}.")
    parser.add_argument("--size", type=int, default=160)
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--bundles", action="store_true")
    parser.add_argument("--precision", default="fp32")
    arguments = parser.parse_args()
    photos = sorted(arguments.photos.rglob("*.jpg"))
    for model in arguments.models:
        name, _, forms = model.partition(":")
        root = arguments.folder.resolve() / name
        if (checkpoint := checkpoint_of(name, root)).exists():
            data = next(each for each in (root / "data.yaml", root / "classes") if each.exists())
        elif arguments.epochs:
            checkpoint, data = trained_model(name, root, arguments.size, arguments.epochs)
        else:
            checkpoint, data = seeded_model(name, photos, root, arguments.size)
        for form in forms.split(",") if forms else [each for each in FORMS if each != "e2e"]:
            measure(checkpoint, data, form, arguments)


if __name__ == "__main__":
    main()
