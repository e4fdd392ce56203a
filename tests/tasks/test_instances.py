"""Instance segmentation: its masks, its layouts, its labels and its scores."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers
from answer_cases import Case, InstanceSegmenter
from faster_coco_eval import mask as coco
from graphs import normal
from tiny_objects import Read, coco_score

from trtforge import TrtforgeError
from trtforge.ingest.libraries.objects import Objects
from trtforge.tasks.instances import InstanceSegmentation, masks, run_lengths
from trtforge.tasks.modalities.images import Frame

TASK = "instance-segmentation"
PLANES = np.full((8, 16, 16), -4.0)
PLANES[0, 2:8, 2:6] = PLANES[1, 9:15, 6:14] = 4
BOXES = np.array([[16, 20, 16, 24], [40, 48, 32, 24], *[[32, 32, 9, 9]] * 6])
SCORES = np.array([0.9, 0.6, *[1e-4] * 6])[:, None]
LOGITS = np.log(SCORES / (1 - SCORES))
CORNERS = np.hstack([BOXES[:, :2] - BOXES[:, 2:] / 2, BOXES[:, :2] + BOXES[:, 2:] / 2])
LAYOUTS = {
    "yolov8": {"out": np.hstack([BOXES, SCORES, np.eye(8, 2)]).T, "protos": PLANES[:2]},
    "rows": {"out": np.hstack([CORNERS, SCORES, 0 * SCORES, np.eye(8, 2)]), "protos": PLANES[:2]},
    "rf-detr": {"dets": BOXES / 64, "labels": np.hstack([LOGITS, LOGITS - 9]), "masks": PLANES},
    "maskformer": {"class_logits": np.hstack([LOGITS, 0 * LOGITS]), "masks": PLANES},
    "mask-rcnn": {
        "boxes": CORNERS, "labels": np.zeros(8), "scores": SCORES[:, 0],
        "masks": (PLANES > 0).repeat(4, 1).repeat(4, 2),
    },
}  # fmt: skip


def test_run_lengths_are_cocos():
    random = np.random.default_rng(0)
    for width, height in [(1, 1), (3000, 2000), *random.integers(1, 40, (60, 2)).tolist()]:
        left, top = (random.integers([width, height]) * random.integers(2)).tolist()
        window = random.random((min(height - top, 50), min(width - left, 50)))
        whole = np.zeros((height, width), np.uint8, "F")
        whole[top:, left:][:50, :50] = window = window < random.choice([0, 0.5, 0.9, 1])
        found = run_lengths.encode(window, (left, top), (width, height))
        assert found == {"size": [height, width], "counts": coco.encode(whole)["counts"].decode()}
        assert np.array_equal(run_lengths.decode(found), whole)


def test_a_mask_is_its_logits_resized_to_the_image_and_cut_to_its_box():
    planes, frame = normal(3, 8, 8), Frame((100, 50), (32, 32), (32, 32), (0, 0))
    logits = torch.tensor(planes[0] - 2 * planes[2])[None, None]
    whole = torch.nn.functional.interpolate(logits, (50, 100), mode="bilinear")[0, 0].numpy() > 0
    own = masks.from_plane(logits[0, 0].numpy(), frame)
    assert np.array_equal(run_lengths.decode(own.run_lengths(frame)), whole)
    cut = masks.from_prototypes(planes, np.array([1, 0, -2]), np.array([9.5, 0, 70, 31.2]), frame)
    assert (cut.corner, cut.pixels.tolist()) == ((10, 0), whole[:32, 10:70].tolist())


@pytest.mark.parametrize(("tall", "factor"), [(16, 1), (12, 2), (14, 4), (13, 4)])
def test_the_padding_is_cut_from_prototypes_before_they_are_resized(tall, factor):
    planes, top = normal(1, 8, 8), (32 - tall) // 2
    frame = Frame((160, 5 * tall), (32, 32), (32, tall), (0, top))
    resize = partial(torch.nn.functional.interpolate, mode="bilinear")
    fine = resize(torch.tensor(planes)[None], scale_factor=factor)
    rows = slice(top * factor // 4, (top + tall) * factor // 4)
    whole = resize(fine[:, :, rows], (5 * tall, 160))[0, 0].numpy() > 0
    found = masks.from_prototypes(planes, np.ones(1), np.array([0, 0, *frame.image]), frame)
    assert np.array_equal(found.pixels, whole)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_objects(layout, tmp_path):
    answer = Read(TASK, tmp_path, LAYOUTS[layout]).answer
    assert [each["score"] for each in answer] == pytest.approx([0.9, 0.6], abs=0.02)
    for entry, corners in zip(answer, 2 * CORNERS, strict=False):
        assert entry["box"] == pytest.approx(corners, abs=1e-4)
        area, mask = np.prod(corners[2:] - corners[:2]), entry["mask"]
        assert (mask["size"], coco.area(mask)) == ([128, 128], pytest.approx(area, rel=0.03))
        assert coco.toBbox(mask)[:2] == pytest.approx(corners[:2])


def test_mask_queries_are_read_as_mask2formers_processor_reads_them(tmp_path):
    from transformers.models.mask2former import modeling_mask2former as modeling

    result = modeling.Mask2FormerForUniversalSegmentationOutput(
        class_queries_logits=torch.tensor(normal(1, 8, 4, scale=2)),
        masks_queries_logits=torch.tensor(normal(1, 8, 6, 6, scale=3)),
    )
    names = InstanceSegmentation.named_heads["Mask2FormerForUniversalSegmentation"]
    outputs = zip(names, InstanceSegmentation.exported(result, names), strict=True)
    read = Read(TASK, tmp_path, {n: a[0].numpy() for n, a in outputs}, None, "abc", min_score=0.05)
    (found,) = transformers.Mask2FormerImageProcessor().post_process_instance_segmentation(
        result, 0.05, target_sizes=[(128, 128)], return_binary_maps=True
    )
    entries = [
        {"class": each["label_id"], "score": each["score"], "mask": mask.numpy() > 0}
        for each, mask in zip(found["segments_info"], found["segmentation"], strict=True)
    ]
    assert len(read.answer) == len(entries) == 8
    assert Objects(entries, (128, 128), 0.05).difference(read.answer, "abc".__getitem__) is None


def test_masks_that_may_cover_only_their_boxes_are_refused(tmp_path):
    with pytest.raises(TrtforgeError, match="may cover its box"):
        Read(TASK, tmp_path, LAYOUTS["mask-rcnn"] | {"masks": PLANES > 0})


def test_the_score_is_cocos_for_polygons_and_run_lengths(tmp_path):
    second = np.zeros((128, 128), np.uint8, "F")
    second[70:116, 52:112] = 1
    lengths = {"size": [128, 128], "counts": coco.encode(second)["counts"].decode()}
    crowd = {"size": [128, 128], "counts": [0, 128, 127 * 128]}
    labels = [
        {"bbox": [16, 16, 32, 48], "segmentation": [[16, 16, 48, 16, 48, 64, 28, 64]], "area": 9},
        {"bbox": [52, 70, 60, 46], "segmentation": lengths, "area": 9},
        {"bbox": [0, 0, 1, 128], "segmentation": crowd, "iscrowd": 1, "area": 9},
    ]
    read = Read(TASK, tmp_path, LAYOUTS["yolov8"], labels)
    answers = [{"score": each["score"], "segmentation": each["mask"]} for each in read.answer]
    theirs = coco_score(tmp_path / "coco.json", answers, "segm")
    assert 0.5 < read.scores["mask_map"] == pytest.approx(theirs) != read.scores["map"]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ("0 .5 .5 .2 .2", r"0.txt, line 1: this is no polygon.*\n.*task: detection"),
        ("0 16 16 48 16 48 64", "line 1: the polygon has values outside 0 to 1"),
        ([{"bbox": [1, 1, 9, 9]}], "annotation 1 of .*no `segmentation`"),
        ([{"bbox": [1, 1, 9, 9], "segmentation": [[1, 2, 3]]}], "cannot read its polygons"),
        ([{"bbox": [1, 1, 9, 9], "segmentation": {"size": [9, 9], "counts": [81]}}], "its size"),
    ],
)
def test_a_label_with_no_mask_is_named(labels, message, tmp_path):
    with pytest.raises(TrtforgeError, match=message):
        Read(TASK, tmp_path, LAYOUTS["yolov8"], labels)


@pytest.mark.parametrize("layout", ["yolov8", "queries"])
@pytest.mark.parametrize("fault", ["mask", "planes"])
def test_a_wrong_mask_in_a_right_box_fails_and_is_shown(layout, fault, tmp_path):
    verdict = Case(InstanceSegmenter(layout), 6, tmp_path).spoil([2], fault=fault).verdict()
    assert verdict.problems
    assert [(each.index, "moved" in each.counts) for each in verdict.changed_answers] == [(2, True)]
