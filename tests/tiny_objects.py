"""Tiny YOLO heads with masks, keypoints or angles, as Ultralytics exports them, and their data.

Making them needs neither PyTorch nor Ultralytics. Each finds the squares of `write_pictures`.
"""

import json
from pathlib import Path

import numpy as np
import onnx
from graphs import graph
from PIL import Image

from trtforge.compiler.graph import edit
from trtforge.core.config.data import ImagePreprocess, Range
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.tasks import task_class
from trtforge.tasks.data import TaskData
from trtforge.tasks.item import Item

LICENSE = "AGPL-3.0 License"
ANGLE = 0.4
OFFSETS = np.array([[0, 0], [-6, -6], [6, 3]])
"""Of the keypoints from a square's middle, in the input's pixels, which are two of the image's."""


def head(task):
    """The boxes of `yolo_graph`, with further values that are a linear function of them."""
    from tiny_tasks import CLASSES, yolo_graph

    model, metadata = yolo_graph(), {"task": task}
    if task == "segment":  # A class's prototype is positive where the image has its colour.
        weights, bias = np.eye(3, 7, 4), np.zeros(3)
    elif task == "pose":
        weights = np.tile(np.eye(3, 7) * [[1], [1], [0]], (3, 1))
        bias, metadata["kpt_shape"] = np.column_stack([OFFSETS, [0.9, 0.8, 0.7]]).ravel(), [3, 3]
    else:
        weights, bias = np.eye(1, 7, 4) / 50, np.array([ANGLE])
    protos = ", float[batch, 3, 16, 16] output1" * (task == "segment")
    tail = graph(
        f"""(float[batch, 7, 144] boxes, float[batch, 3, 64, 64] pure)
            => (float[batch, {7 + len(bias)}, 144] output0 {protos}) {{
            mixed = MatMul(mix, boxes)
            further = Add(mixed, shift)
            output0 = Concat<axis=1>(boxes, further)
            coarse = AveragePool<kernel_shape=[4, 4], strides=[4, 4]>(pure)
            output1 = Sub(coarse, level)
        }}""",
        mix=weights.astype("f"),
        shift=bias.astype("f")[:, None],
        level=np.float32(0.4),
    ).graph
    edit.rename(model.graph, {"output0": "boxes"})
    model.graph.node[-1].name = "boxes_node"
    del model.graph.output[:]
    for part in ("node", "initializer", "output"):
        getattr(model.graph, part).extend(getattr(tail, part))
    edit.prune(model.graph)
    edit.set_dims(model.graph.input[0], [1, 3, 64, 64])
    for output in model.graph.output:
        output.type.tensor_type.shape.dim[0].dim_value = 1
    metadata |= {"names": dict(enumerate(CLASSES)), "imgsz": [64, 64], "stride": 32, "batch": 1}
    metadata |= {"end2end": False, "license": LICENSE}
    onnx.helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
    return model


def label_values(task, left, top, size):
    """What follows the class on the line of a square of 32 pixels."""
    middle, corners = (
        np.array([left, top]) + 16,
        16 * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]),
    )
    if task == "pose":
        points = np.column_stack([(middle + 2 * OFFSETS) / size, [2, 2, 1]])
        return [*middle / size, *np.divide(32, size), *points.ravel()]
    cos, sin = (np.cos(ANGLE), np.sin(ANGLE)) if task == "obb" else (1, 0)
    return ((middle + corners @ [[cos, sin], [-sin, cos]]) / size).ravel()


def make(folder, task):
    """A model and a data set with `train` and `val`. Returns their keys for `params.yaml`."""
    from tiny_tasks import CLASSES, write_pictures

    boxes = write_pictures(folder / "images/val", 20)
    for each in ("images/train", "labels/val"):
        (folder / each).mkdir(parents=True)
    for number, (file, own) in enumerate(boxes.items()):
        size = Image.open(file).size
        if number >= 12:
            file.rename(folder / "images/train" / file.name)
            continue
        rows = [(kind, *label_values(task, left, top, size)) for left, top, _, _, kind in own]
        np.savetxt(folder / f"labels/val/{file.stem}.txt", rows, "%g")
    shape = "kpt_shape: [3, 3]\n" * (task == "pose")
    keys = f"train: images/train\nval: images/val\nnames: {CLASSES}\n{shape}"
    (folder / "data.yaml").write_text(keys)
    onnx.save(head(task), folder / "best.onnx")
    return {"source": str(folder / "best.onnx"), "data": str(folder / "data.yaml")}


def instances(folder):
    return make(folder, "segment")


def poses(folder):
    return make(folder, "pose")


def rotated(folder):
    return make(folder, "obb")


def write_coco(file, images, annotations):
    """With the one category `thing`. An annotation has at least its `bbox`."""
    listed = [
        {"id": number, "file_name": Path(each).name}
        | dict(zip(("width", "height"), Image.open(each).size, strict=True))
        for number, each in enumerate(images)
    ]
    usual = {"image_id": 0, "category_id": 1, "iscrowd": 0}
    annotations = [usual | each | {"id": at} for at, each in enumerate(annotations, 1)]
    categories = [{"id": 1, "name": "thing"}]
    file.write_text(
        json.dumps({"images": listed, "categories": categories, "annotations": annotations})
    )
    return file


class Read:
    """A task that has read blank images, for which a model of 64 x 64 gives made-up outputs."""

    def __init__(self, name, folder, outputs, labels=None, classes=("thing",), **postprocess):
        """`labels` is a text for the one image's YOLO file, or a list of COCO's annotations."""
        self.outputs = {key: np.float32(array)[None] for key, array in outputs.items()}
        Image.new("RGB", (128, 128)).save(file := folder / "0.png")
        record = Preprocessing(kind="image", inputs=["x"], sizes=[Range.only(64)] * 2, task=name)
        record.image, record.classes = ImagePreprocess(resize="letterbox"), list(classes)
        record.postprocess, self.notes, place = postprocess, [], None
        if isinstance(labels, str):
            (place := folder / "labels").mkdir(exist_ok=True)
            (place / "0.txt").write_text(labels)
        elif labels:
            place = write_coco(folder / "coco.json", [file], labels)
        self.task, items = task_class(name)(record), [Item(file, file.name)]
        source = (folder, place, bool(place), self.notes.append, print, lambda: items)
        (self.item,) = self.task.read(TaskData(*source, lambda _: self.outputs, dict))
        self.about = self.task.encode(file, print)[0].about

    @property
    def answer(self):
        return self.task.answers([[self.outputs]], [[self.about]])[0]

    @property
    def scores(self):
        tally = self.task.tally_outputs([self.outputs], [self.about], self.item.label)
        return self.task.score(np.array([tally]))


def coco_score(file, answers, kind, **options):
    """COCO's mean precision for one image's answers, by faster-coco-eval from end to end."""
    from faster_coco_eval import COCO, COCOeval_faster

    truth = COCO(str(file))
    found = truth.loadRes([{"image_id": 0, "category_id": 1} | each for each in answers])
    judge = COCOeval_faster(truth, found, kind, **options)
    judge.run()
    return judge.stats[0]
