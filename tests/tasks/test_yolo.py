"""Detectors that come as an ONNX file, and whose outputs must be recognised."""

import contextlib

import independent
import numpy as np
import onnx
import pytest
import torch
from graphs import graph, ints, normal
from PIL import Image
from task_projects import assert_ruined, fixtures
from tiny_tasks import CATEGORIES, CLASSES, yolo_graph
from torchvision.ops import batched_nms, box_convert

from trtforge import TrtforgeError
from trtforge.compiler.graph.batch_axes import alike
from trtforge.compiler.graph.session import Session
from trtforge.core.config.data import ImagePreprocess, Range
from trtforge.core.logs import log
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.serve.predictor import check_min_score
from trtforge.tasks.data import TaskData
from trtforge.tasks.detection import Detection, readings
from trtforge.tasks.item import Item
from trtforge.tasks.modalities.image_files import open_image

example, project = fixtures("yolo")


def letterboxed_boxes(file):
    picture, canvas = Image.open(file), Image.new("RGB", (64, 64), (114,) * 3)
    corner = tuple((64 - side // 2) // 2 for side in picture.size)
    canvas.paste(picture.resize([n // 2 for n in picture.size], Image.Resampling.BILINEAR), corner)
    pixels = np.asarray(canvas, "f").transpose(2, 0, 1)[None] / 255
    head = torch.tensor(Session(yolo_graph())({"images": pixels})["output0"][0].T)
    head = head[head[:, 4:].amax(1) >= 0.001]
    boxes, (scores, classes) = box_convert(head[:, :4], "cxcywh", "xyxy"), head[:, 4:].max(1)
    placed = (2 * (boxes.numpy() - corner * 2)).clip(0, picture.size * 2)
    return np.column_stack([placed, scores, classes])[batched_nms(boxes, scores, classes, 0.7)]


def test_the_scores_are_those_of_a_letterbox_torchvisions_nms_and_coco(project):
    rows = list(map(letterboxed_boxes, sorted((project.data / "images").iterdir())))
    theirs = independent.coco_scores(project.data / "coco.json", rows, CATEGORIES.__getitem__)
    assert 0.5 < theirs["map"] < 0.99
    assert project.scores(labels="data/coco.json", classes=CLASSES) == pytest.approx(
        theirs, abs=1e-3
    )


def test_a_graph_with_its_own_nms_gives_the_same_scores(project, example):
    tail = graph(
        """(float[batch, 7, 144] head) => (float[n, 4] boxes, float[n] scores, int64[n] labels) {
            placing, chance = Split<axis=1>(head, sizes)
            centred = Transpose<perm=[0, 2, 1]>(placing)
            kept = NonMaxSuppression<center_point_box=1>(centred, chance, most, overlap, bottom)
            where = Gather<axis=1>(kept, image_and_box)
            corners = MatMul(centred, cornering)
            boxes = GatherND(corners, where)
            scores = GatherND(chance, kept)
            labels = Gather<axis=1>(kept, one)
        }""",
        sizes=ints(4, 3),
        most=ints(100),
        overlap=np.float32([0.7]),
        bottom=np.float32([0.001]),
        image_and_box=ints(0, 2),
        cornering=np.kron([[1, 1], [-0.5, 0.5]], np.eye(2)).astype("f"),
        one=np.int64(1),
    )
    project.give(onnx.compose.merge_models(yolo_graph(), tail, [("output0", "head")]))
    project.model(source="data/net.onnx", preprocess={"resize": "letterbox"})
    row = project.configure(batch_sizes=[1]).run()["fp16", 1]
    assert (row["status"], "layout: lists" in project.notes) == ("passed", True), row["reason"]
    scores = {name: score["reference"] for name, score in row["scores"].items()}
    assert scores == pytest.approx(example.reported, abs=0.01)


def test_what_was_guessed_is_said(example):
    assert "layout: yolov8, box_format: cxcywh, box_units: pixels" in example.notes
    assert "letterbox" in example.notes


def test_swapped_classes_fail(example):
    def swapped(outputs, feed):
        outputs["output0"][:, 4:6] = outputs["output0"][:, [5, 4]]

    assert_ruined(example.judged(swapped), "map")


@pytest.mark.parametrize(("value", "passes"), [(5000, True), (np.nan, False)])
def test_a_box_that_no_answer_holds_may_be_wrong_but_must_be_finite(example, value, passes):
    def spoilt(outputs, feed):
        cells = outputs["output0"].transpose(0, 2, 1)
        cells[cells[..., 4:].max(2) < 5e-4, :4] = value

    assert (example.judged(spoilt).problems == []) == passes


def test_labels_as_people_save_them(project, example):
    for number, file in enumerate(sorted((project.data / "labels").glob("0*.txt"))):
        rows = np.loadtxt(file)
        if number % 2:  # As polygons.
            rows = [
                [n, *np.ravel([[x + a * w, y + b * h] for a in (-0.5, 0.5) for b in (-0.5, 0.5)])]
                for n, x, y, w, h in rows
            ]
        np.savetxt(file, rows, "%g", "\t", "\r\n\r\n", encoding="utf-8-sig")
    assert project.scores() == pytest.approx(example.reported, abs=1e-3)


@pytest.mark.parametrize(
    ("line", "message"),
    [("0 40 40 32 32", "outside 0 to 1"), ("3 .5 .5 .1 .1", "no class 3"), ("0 .5 .5", "no box")],
)
def test_a_bad_line_is_named(project, line, message):
    (project.data / "labels/004.txt").write_text(f"0 .5 .5 .1 .1\n{line}\n")
    project.refuses(f"004.txt, line 2: .*{message}")


def test_a_metric_gets_each_items_id_inputs_label_and_answer(project):
    (project.folder / "own.py").write_text(
        "def hits(samples):\n"
        "    return sum(s['id'].endswith('.png') and s['inputs']['images'].shape[2] == 64\n"
        "        and s['answer'][0]['label'] in [box['label'] for box in s['label']]\n"
        "        for s in samples)\n"
    )
    project.model(metric="own:hits").until("score", "score")
    assert project.judged(lambda outputs, feed: None).scores["metric"].reference == 12


CORNERS = np.float32([[10, 20, 30, 40], [11, 20, 31, 40], [40, 40, 60, 50], *[[0, 0, 9, 9]] * 17])
CENTRED = np.hstack([(CORNERS[:, :2] + CORNERS[:, 2:]) / 2, CORNERS[:, 2:] - CORNERS[:, :2]])
CHANCES = np.abs(normal(20, 3, scale=1e-5))
CHANCES[[0, 1, 2], [2, 2, 0]] = 0.9, 0.8, 0.6
KEPT = [0, 2]
SCORES, LABELS = CHANCES[KEPT].max(1), CHANCES[KEPT].argmax(1)
OUTPUTS = {
    "yolov8": {"out": np.hstack([CENTRED, CHANCES]).T},
    "yolov5": {"out": np.hstack([CENTRED, np.full((20, 1), 0.9), CHANCES / 0.9])},
    "dense": {"boxes": CORNERS / 64, "scores": CHANCES},
    "rows": {"out": np.column_stack([CORNERS[KEPT], SCORES, LABELS])},
    "lists": {"labels": LABELS, "boxes": CORNERS[KEPT], "scores": SCORES},
}


@pytest.mark.parametrize("layout", OUTPUTS)
def test_each_layout_is_recognised_and_gives_the_same_boxes(layout):
    outputs, picture = {n: a[None] for n, a in OUTPUTS[layout].items()}, Image.new("RGB", (128, 64))
    preprocessing = Preprocessing(
        kind="image", inputs=["x"], sizes=[Range.only(64)] * 2, classes=CLASSES
    )
    preprocessing.image, source = ImagePreprocess(resize="stretch"), TaskData(*[None] * 8)
    source.run, source.note, source.guess_preprocess = lambda _: outputs, print, dict
    readings.settle(task := Detection(preprocessing), source, [Item(picture, "")], None)
    answer = task.plain(task.decode([outputs], [task.encode(picture, print)[0].about]))
    assert (task.options.layout, [box["label"] for box in answer]) == (
        layout,
        ["blue", "red"],
    )
    found = np.array([[*box["box"], box["score"]] for box in answer])
    assert found == pytest.approx(np.array([[20, 20, 60, 40, 0.9], [80, 40, 120, 50, 0.6]]))


def test_rows_that_tie_and_swap_are_no_sign_that_a_batch_mixes_its_samples():
    rows = normal(1, 100, 6)
    rows[..., 4] = np.linspace(1, 0.1, 100)
    rows[0, 61, 4] = rows[0, 60, 4]
    tied, apart = rows.copy(), rows.copy()
    tied[0, [60, 61], :4], apart[0, [10, 11], :4] = rows[0, [61, 60], :4], rows[0, [11, 10], :4]
    assert (alike(tied, rows), alike(apart, rows)) == (True, False)


def box_of_the_red(image, order):
    rows, columns = np.nonzero(np.asarray(open_image(image))[..., 0])
    corners = np.float32([columns.min(), rows.min(), columns.max(), rows.max()])
    box = corners[[1, 0, 3, 2]] if order == "yxyx" else corners
    lists = {"detection_boxes": [box, 0 * box], "scores": [0.9, 0], "labels": [0, 0]}
    return {name: np.float32([values]) for name, values in lists.items()}


@pytest.mark.parametrize("order", ["xyxy", "yxyx", None])
def test_with_no_labels_a_shifted_image_shows_the_order_of_the_corners(order):
    pictures = [Image.new("RGB", (64, 64)) for _ in range(4)]
    for number, picture in enumerate(pictures):
        picture.paste("red", (5 + number, 30, 20, 50))
    preprocessing = Preprocessing(kind="image", inputs=["x"], sizes=[Range.only(64)] * 2)
    preprocessing.image, source = ImagePreprocess(resize="stretch"), TaskData(*[None] * 8)
    source.note, source.guess_preprocess = print, dict
    source.run = lambda image: box_of_the_red(image if order else pictures[0], order)
    task, items = Detection(preprocessing), [Item(each, "") for each in pictures]
    with contextlib.nullcontext() if order else pytest.raises(TrtforgeError, match="yxyx"):
        readings.settle(task, source, items, None)
        assert task.options.box_format == order


@pytest.mark.parametrize("shuffles", [False, True])
def test_a_column_of_boxes_that_ignores_the_image_does_not_put_y_first(shuffles):
    """Under a shift of 8 pixels, each box lands on its neighbour if y is taken to come first."""
    random, tops = np.random.default_rng(0), np.arange(0, 56, 8)
    boxes = np.float32([[50, top, 60, top + 7] for top in tops])

    def run(_):
        scores = random.uniform(0.5, 1, len(tops)) if shuffles else np.linspace(0.9, 0.5, len(tops))
        lists = {"boxes": boxes, "scores": scores, "labels": 0 * tops}
        return {name: np.float32([values]) for name, values in lists.items()}

    preprocessing = Preprocessing(kind="image", inputs=["x"], sizes=[Range.only(64)] * 2)
    preprocessing.image, source = ImagePreprocess(resize="stretch"), TaskData(*[None] * 8)
    source.note, source.guess_preprocess, source.run = (notes := []).append, dict, run
    items = [Item(random.integers(0, 255, (64, 64, 3), "u1"), "") for _ in range(8)]
    readings.settle(task := Detection(preprocessing), source, items, None)
    assert task.options.box_format == "xyxy"
    assert any("x was taken to come first" in note for note in notes)


def test_a_min_score_under_the_exports_own_is_not_ignored_silently(monkeypatch):
    monkeypatch.setattr(log, "warning", (said := []).append)
    task = Detection(Preprocessing(kind="image", inputs=["x"], sizes=[Range.only(64)] * 2))
    task.metadata.least_score = 0.4
    for asked in (0.5, 0.4, 0.123, 0.123):
        check_min_score(asked, task)
    assert ["nothing under 0.4" in each for each in said] == [True]


def test_what_an_ultralytics_head_has_beside_its_boxes_is_never_lost_silently(project):
    file = project.folder / project.params["models"]["net"]["source"]
    onnx.helper.set_model_props(model := onnx.load(file), {"task": "pose"})
    onnx.save(model, file)
    assert "not their keypoints" in project.until("dataset").notes
    onnx.helper.set_model_props(model, {"task": "obb"})
    onnx.save(model, file)
    project.until("check").refuses("rotated")
