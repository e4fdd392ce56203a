import json

import independent
import numpy as np
import pytest
import tiny_tasks
import torch
import transformers
from graphs import graph, ints, normal
from PIL import Image
from planting import IMAGE_MISTAKES, assert_parts_at, plant, squash
from task_projects import TaskProject, assert_ruined, fixtures

from trtforge import TrtforgeError
from trtforge.compiler.graph.session import Session
from trtforge.ingest.sources.torch_onnx import check_export

example, project = fixtures("detection")


def test_the_scores_are_those_of_transformers_and_coco(example):
    assert example.reported == example.independent(independent.detection)


def test_a_model_that_resizes_its_positions_to_each_image(tmp_path):
    config = transformers.YolosConfig(
        image_size=[96, 160], num_detection_tokens=6, **tiny_tasks.LAYERS
    )
    processor = transformers.YolosImageProcessor(size={"shortest_edge": 96, "longest_edge": 160})
    model = tiny_tasks.detection(tmp_path / "data", config=config, processor=processor)
    project = TaskProject(tmp_path, models={"net": model}).until("prepare")
    assert project.scores() == project.independent(independent.detection)


def test_an_export_may_rank_its_queries_in_another_order_but_not_mix_them():
    model = graph(
        """(float[2, 5, 4] x) => (float[2, 5, 4] logits, float[2, 5, 4] boxes) {
            logits, places = TopK<axis=1>(x, five) boxes = Sin(logits) }""",
        five=ints(5),
    )
    feeds = [{"x": torch.from_numpy(normal(2, 5, 4))}]
    logits, boxes = Session(model)({"x": normal(2, 5, 4)}).values()
    swapped = [1, 0, 2, 4, 3]
    assert check_export(model, lambda _: (logits[:, swapped], boxes[:, swapped]), feeds) == 0
    with pytest.raises(TrtforgeError, match="the export differs from the framework"):
        check_export(model, lambda _: (logits[:, swapped], boxes), feeds)


def test_an_answer_is_in_the_images_own_pixels(example):
    file = example.data / "images/001.png"
    (theirs,) = independent.boxes(example.data / "model", [file])
    theirs, ours = theirs[np.argsort(-theirs[:, 4])], example.answers()[1]
    assert [box["label"] for box in ours] == [
        ("red", "green", "blue")[int(n)] for n in theirs[:, 5]
    ]
    found = np.array([[*box["box"], box["score"]] for box in ours])
    assert found == pytest.approx(theirs[:, :5], abs=0.01)


def test_boxes_that_move_fail(example):
    def moved(outputs, feed):
        outputs["pred_boxes"][..., :2] += 0.15

    accuracy = example.judged(moved)
    assert_ruined(accuracy, "map")
    assert len(set(accuracy.changed_answers[0].pictures)) == 2
    worst = accuracy.changed_answers[0]
    assert worst.difference and worst.counts.keys() & {"moved", "lost"}


def test_with_no_labels_the_references_answers_judge(project):
    def swapped(outputs, feed):
        outputs["logits"][..., :3] = np.roll(outputs["logits"][..., :3], 1, -1)

    del project.params["models"]["net"]["labels"]
    assert project.scores() == {"map": 1, "map50": 1}
    accuracy = project.judged(swapped)
    assert "agree with the reference's to" in accuracy.problems[0]
    assert accuracy.scores["map"].is_agreement and accuracy.answer_count >= accuracy.changed_count


def test_a_photo_that_its_camera_turned_keeps_its_boxes(project, example):
    for file in (project.data / "images").iterdir():
        picture = Image.open(file).transpose(Image.Transpose.ROTATE_90)
        (exif := picture.getexif())[274] = 6
        picture.save(file, exif=exif)
    assert project.scores() == pytest.approx(example.reported)


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("annotations", {"category_id": 5}, "annotation 1 of data/coco.json names category 5"),
        ("annotations", {"bbox": [1, 2, -3, 4]}, r"annotation 1 of .* has the box \[1, 2, -3"),
        ("images", {"width": 64, "height": 48}, "000.png is 128 x 96 .* says 64 x 48"),
    ],
)
def test_a_bad_label_is_named(project, part, change, message):
    coco = json.loads((project.data / "coco.json").read_text())
    coco[part][0] |= change
    (project.data / "coco.json").write_text(json.dumps(coco))
    project.refuses(message)


@pytest.mark.parametrize(("step", "mistake"), IMAGE_MISTAKES)
def test_a_mistake_in_preparing_an_image_parts_it_from_its_library(project, step, mistake):
    assert_parts_at(plant(project, "image", **mistake), step)


@pytest.mark.parametrize("mistake", [{"box_units": "pixels"}, {"box_format": "xywh"}])
def test_wrong_box_units_part_it_from_its_library(project, mistake):
    assert_parts_at(plant(project, "postprocess", **mistake), "box units")


def test_a_wrong_activation_parts_it_from_its_library(project, monkeypatch):
    monkeypatch.setattr("trtforge.tasks.detection.layouts.softmax", squash)
    assert_parts_at(project, "activation")
