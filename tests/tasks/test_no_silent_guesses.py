"""What no library states is decided from all samples, or refused with the key that settles it."""

import json

import numpy as np
import onnx
import pytest
from graphs import graph, ints, normal
from PIL import Image

from trtforge import TrtforgeError
from trtforge.core.config.data import ImagePreprocess, Range
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.tasks import task_class
from trtforge.tasks.data import TaskData
from trtforge.tasks.item import Item
from trtforge.tasks.skill import is_near_chance
from trtforge.tasks.task import softmax

BUNDLE = "models/package/bundles/net_batch_4"
ROWS = np.float32(softmax(normal(24, 3)))


def through(tail="Identity"):
    return graph(f"(float[batch, 3] x) => (float[batch, 3] y) {{ y = {tail}(x) }}")


def settled(project):
    project.stage("probe")
    for stage in ("export", "dataset"):
        project.stage(stage, "net")
    return Preprocessing.load(project.folder / "models/dataset/net/preprocessing")


def test_one_sample_shows_that_all_scores_are_logits(project):
    def served(rows):
        preprocessing = settled(project.give(through(), x=rows).model(task="classification"))
        answer = task_class("classification")(preprocessing).decode([{"y": ROWS[:1]}], [None])
        return answer[0]["score"]

    assert served(ROWS) == pytest.approx(ROWS[0].max())
    assert served(np.vstack([ROWS, [[4, -1, 0]]])) == pytest.approx(softmax(ROWS[0]).max())


def test_scores_that_fit_both_readings_are_refused_until_a_key_says(project):
    project.give(through("Sigmoid"), x=normal(24, 3), labels=normal(24, 3).argmax(1))
    with pytest.raises(TrtforgeError, match=r"(?s)scores: probabilities.*scores: logits"):
        settled(project)
    assert settled(project.model(postprocess={"scores": "probabilities"})).metadata == {
        "logits": False
    }


def test_a_reference_near_chance_closes_the_gate_unless_the_user_expects_it(project):
    project.configure(package={"allow_emulated": True})
    project.give(through("Tanh"), x=normal(24, 3), labels=normal(24, 3).argmin(1))
    with pytest.raises(TrtforgeError, match=r"top1 is 0 .* near chance.*`classes`.*at_least: 0"):
        project.until("gate")
    project.model(scores={"top1": {"at_least": 0}}).until("package", "score")
    assert (project.folder / BUNDLE).exists()


@pytest.mark.parametrize(
    ("given", "true", "is_near"),
    [
        ([0] * 20, [0] * 14 + [1] * 6, True),
        ([0, 1] * 10, [0, 1] * 6 + [1, 0] * 4, True),
        ([0, 1] * 500, [0, 1] * 300 + [1, 0] * 200, False),
        ([0, 1] * 4, [0, 1] * 3 + [1, 0], False),
        ([0] * 16 + [1] * 4, [0] * 20, False),
    ],
    ids=["one answer", "luck", "weak but real", "few", "one class"],
)
def test_what_is_near_chance_for_a_classifier(given, true, is_near):
    task = task_class("classification")(Preprocessing(kind="arrays", inputs=[]))
    assert is_near_chance(task, np.column_stack([given, true, [2] * len(true)])) == is_near


@pytest.mark.parametrize(
    "name",
    ["detection", "segmentation", "token-classification", "question-answering", "regression",
     "speech-recognition", "multi-label-classification"],
)  # fmt: skip
def test_every_task_tells_right_labels_from_those_of_other_items(name, tmp_path):
    from answer_cases import SUBJECTS, Case

    from trtforge.tasks.skill import stacked

    def skill(right):
        case = Case(SUBJECTS[name][0], 30, tmp_path, right=right)
        rows = zip(case.expected, case.abouts, case.labels, strict=True)
        return case.task.skill(stacked([case.task.tally_outputs([o], [a], t) for o, a, t in rows]))

    assert skill(1) > 0.9
    assert skill(0) < 0.6


def greys(project, **metadata):
    """A classifier of dark, middle and light images, which was made for pixels from 0 to 1."""
    text = """(float[batch, 3, 8, 8] x) => (float[batch, 3] y) {
        mean = ReduceMean<keepdims=0>(x, sides) logits = Gemm(mean, w, b) y = Softmax(logits) }"""
    w, b = np.tile(np.float32([0, 5, 10]), (3, 1)), np.float32([0, -5, -15])
    onnx.helper.set_model_props(model := graph(text, sides=ints(2, 3), w=w, b=b), metadata)
    for number in range(24):
        (folder := project.folder / "data/greys" / "abc"[number % 3]).mkdir(
            parents=True, exist_ok=True
        )
        Image.new("L", (8, 8), 20 + 85 * (number % 3) + number).save(folder / f"{number}.png")
    return project.give(model).model(data="data/greys")


def test_a_guessed_normalisation_that_the_labels_refute_is_refused(project):
    both = r"top1 is 0.667 with `preprocess: .*0.485.* and 1 with `preprocess: .*mean: \[0.0\]"
    with pytest.raises(TrtforgeError, match=both):
        settled(greys(project))
    assert settled(project.model(preprocess={"mean": 0})).image.std == [1]


def test_an_ultralytics_classifier_brings_its_own_normalisation_and_names(project):
    found = settled(
        greys(project, task="classify", names="{0: 'x', 1: 'y', 2: 'z'}").model(labels="none")
    )
    assert (found.task, found.classes) == ("classification", ["x", "y", "z"])
    assert (found.image.mean, found.image.std) == ([0], [1])


class Made:
    """A task that reads made-up outputs, one for each of some blank images of 64 x 64."""

    def __init__(self, name, folder, outputs, labels=None, classes=(), **postprocess):
        files = [folder / f"{number}.png" for number in range(len(outputs))]
        for file in files:
            Image.new("RGB", (64, 64)).save(file)
        record = Preprocessing(kind="image", inputs=["x"], sizes=[Range.only(64)] * 2, task=name)
        record.image, record.classes = ImagePreprocess(resize="stretch"), list(classes)
        record.postprocess = postprocess
        self.task = task_class(name)(record)
        images = [Item(file, file.name) for file in files]

        def run(file):
            return {n: np.float32(a)[None] for n, a in outputs[files.index(file)].items()}

        data = TaskData(folder, labels, bool(labels), print, print, lambda: images, run, dict)
        self.items, self.options = list(self.task.read(data)), self.task.options


def box(number):
    return [4 + 3 * number, 30, 12, 20]


def coco(folder, categories, first):
    document = {
        "images": [{"id": n, "file_name": f"{n}.png"} for n in range(9)],
        "categories": [{"id": n, "name": f"kind {n}"} for n in range(categories)],
        "annotations": [
            {"image_id": n, "category_id": first + n % 3, "bbox": box(n)} for n in range(9)
        ],
    }
    (file := folder / "coco.json").write_text(json.dumps(document))
    return file


def yolov5(number, background=0.3):
    """Class scores are high where there is no object too, as training leaves them."""
    head = np.tile([32, 32, 9, 9, 1e-4, *[background] * 3], (40, 1))
    x, y, w, h = box(number)
    head[0] = [x + w / 2, y + h / 2, w, h, 0.9, *(0.01 + 0.8 * np.eye(3)[number % 3])]
    return {"out": head}


@pytest.mark.parametrize("first", [0, 1])
def test_a_spare_category_does_not_make_yolov5_into_yolov8(tmp_path, first):
    made = Made("detection", tmp_path, [*map(yolov5, range(9))], coco(tmp_path, 4, first))
    assert made.options.layout == "yolov5"
    assert made.task.preprocessing.classes == [f"kind {first + n}" for n in range(3)]


def test_a_head_that_fits_two_layouts_is_refused(tmp_path):
    heads = [yolov5(number, 1e-3) for number in range(9)]
    with pytest.raises(TrtforgeError, match=r"layout: yolov8.*layout: yolov5"):
        Made("detection", tmp_path, heads)
    assert Made("detection", tmp_path, heads, layout="yolov5").task.metadata.count == 3


def listed(rows):
    rows = np.reshape(rows, (-1, 6))
    return {"boxes": rows[:, :4], "scores": rows[:, 4], "labels": rows[:, 5]}


def test_units_and_activation_come_from_all_images(tmp_path):
    rows = [[0] * 12, *[[0.1, 0.1, 0.5, 0.5, 0.9, 0] * 2] * 40, [0.1, 0.1, 0.5, 0.5, 3, 0] * 2]
    options = Made("detection", tmp_path, [*map(listed, rows)]).options
    assert (options.box_units, options.scores) == ("fractions", "logits")


def test_labels_settle_the_box_format_and_without_them_sizes_are_no_corners(tmp_path):
    outputs = [listed([*box(n), 0.9, n % 3, 0, 0, 0, 0, 0, 0]) for n in range(9)]
    assert Made("detection", tmp_path, outputs, coco(tmp_path, 3, 0)).options.box_format == "xywh"
    with pytest.raises(TrtforgeError, match=r"box_format: cxcywh.*box_format: xywh"):
        Made("detection", tmp_path, outputs)


def test_a_segmenters_output_is_read_from_all_images(tmp_path):
    planes = [{"y": np.full((1, 8, 8), value)} for value in (0.2, 0.4, -0.5, 0.7)]
    assert Made("segmentation", tmp_path, planes).task.metadata.level == 0
    assert Made("segmentation", tmp_path, [{"y": normal(16, 16, 3)}]).task.metadata.count == 3
    with pytest.raises(TrtforgeError, match=r"class_axis: first.*class_axis: last"):
        Made("segmentation", tmp_path, [{"y": normal(8, 8, 8)}])
