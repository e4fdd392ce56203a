"""Pose: its keypoints, its layouts, its labels and its scores."""

import numpy as np
import pytest
import transformers
from answer_cases import Case, Poser
from planting import parity
from tiny_objects import Read, coco_score
from tiny_tasks import LAYERS, save_model, write_pictures

from trtforge import TrtforgeError

BOXES = np.array([[16, 20, 16, 24], [40, 48, 32, 24], *[[32, 32, 9, 9]] * 78])
SCORES = np.array([0.9, 0.6, *[1e-4] * 78])[:, None]
CORNERS = np.hstack([BOXES[:, :2] - BOXES[:, 2:] / 2, BOXES[:, :2] + BOXES[:, 2:] / 2])
POINTS = np.random.default_rng(0).uniform(0, 1, (80, 17, 3)) * [8, 8, 1]
POINTS[..., :2] += BOXES[:, None, :2]
FLAT = POINTS.reshape(80, -1)
LAYOUTS = {
    "yolov8": {"out": np.hstack([BOXES, SCORES, FLAT]).T},
    "yolov5": {"out": np.hstack([BOXES, SCORES / 0.95, np.full((80, 1), 0.95), FLAT])},
    "rows": {"out": np.hstack([CORNERS, SCORES, 0 * SCORES, FLAT])},
    "lists": {"boxes": CORNERS, "labels": np.zeros(80), "scores": SCORES[:, 0], "kpts": POINTS},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_keypoints(layout, tmp_path):
    read = Read("pose", tmp_path, LAYOUTS[layout])
    assert read.task.options.layout == layout
    found = np.array([each["keypoints"] for each in read.answer])
    assert found == pytest.approx(POINTS[:2] * [2, 2, 1], abs=1e-4)


def test_keypoints_with_no_scores_need_their_shape(tmp_path):
    outputs = {"out": np.hstack([BOXES, SCORES, POINTS[:, :3, :2].reshape(80, 6)]).T}
    with pytest.raises(TrtforgeError, match="keypoint_shape"):
        Read("pose", tmp_path, outputs)
    first, _ = Read("pose", tmp_path, outputs, keypoint_shape=[3, 2]).answer
    assert first["keypoints"][2] == pytest.approx([*2 * POINTS[0, 2, :2], 1])


def test_the_score_is_cocos(tmp_path):
    true = 2 * POINTS[:3] + np.random.default_rng(1).normal(0, 1.5, (3, 17, 3))
    true[..., 2] = np.arange(17) % 3 * np.array([[1], [1], [0]])
    labels = [
        {"bbox": [*2 * box[:2], *2 * (box[2:] - box[:2])], "keypoints": own.ravel().tolist()}
        | {"area": 1200, "num_keypoints": int(np.sum(own[:, 2] > 0))}
        for box, own in zip(CORNERS, true, strict=False)
    ]
    read = Read("pose", tmp_path, LAYOUTS["yolov8"], labels)
    answers = [{"score": e["score"], "keypoints": sum(e["keypoints"], [])} for e in read.answer]  # noqa: RUF017
    theirs = coco_score(tmp_path / "coco.json", answers, "keypoints")
    assert 0.3 < read.scores["pose_map"] == pytest.approx(theirs) and theirs < 0.95


def test_a_crowd_of_more_than_coco_counts_agrees_with_itself(tmp_path):
    corners = np.arange(80)[:, None] % [9, 7, 9, 7] * 6 + [0, 0, 5, 5]
    read = Read("pose", tmp_path, {"out": np.hstack([corners, SCORES / 2 + 0.3, 0 * SCORES, FLAT])})
    answer = read.task.decode([read.outputs], [read.about])
    (label,) = read.task.as_labels(lambda: [answer])
    assert read.task.disagreement([read.task.tally(answer, label)]) == pytest.approx(0)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ("0 .5 .5 .2 .2", "line 1: 4 values follow the class, and a box with 17 keypoints"),
        ("0 .5 .5 .2 .2" + " 40 40 2" * 17, "line 1: a keypoint has values outside 0 to 1"),
        ([{"bbox": [1, 1, 9, 9]}], "neither it nor any other has `keypoints`"),
        (
            [{"bbox": [1, 1, 9, 9], "keypoints": [1, 1, 2] * 4}],
            "17 keypoints, and the labels have 4",
        ),
    ],
)
def test_labels_that_do_not_fit_the_keypoints_are_named(labels, message, tmp_path):
    with pytest.raises(TrtforgeError, match=message):
        Read("pose", tmp_path, LAYOUTS["yolov8"], labels)


def test_vitpose_answers_as_its_processor_does(project):
    backbone = transformers.VitPoseBackboneConfig(image_size=[64, 48], out_indices=[1], **LAYERS)
    config = transformers.VitPoseConfig(backbone_config=backbone, num_labels=4)
    processor = transformers.VitPoseImageProcessor(size={"height": 64, "width": 48})
    source = save_model(project.folder / "data", "PoseEstimation", config, processor)
    write_pictures(project.folder / "data/images", 4)
    project.model(source=f"hf:{source}", data="data/images").until("prepare")
    found = parity(project)
    assert (found.fault, found.answers) == (None, 7), found.shown


@pytest.mark.parametrize("fault", ["keypoint", "keypoint scores"])
def test_a_wrong_keypoint_in_a_right_box_fails(fault, tmp_path):
    assert Case(Poser("yolov8"), 12, tmp_path).spoil([2], fault=fault).verdict().problems
