"""COCO's mean average precision, from faster-coco-eval.

It matches one image at a time and sums up later, so that a bootstrap only repeats the sums.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster
from faster_coco_eval import faster_eval_api_cpp as native
from faster_coco_eval.core.cocoeval import Params

from trtforge.core.tensors import Array
from trtforge.tasks.detection.layouts import MOST_BOXES

Matches = dict[int, Any]
Labels = Sequence[Mapping[str, Any]]
"""An image's true objects, each with a `class`, a `box`, and whether it is a `crowd`."""


def match(rows: Array, labels: Labels, most: int, overlaps: Array | None = None) -> Matches:
    """Match the `most` best rows of each class with the true objects.

    `overlaps` has a row for each of the rows and a column for each label. By default it is the IoU
    of their boxes.
    """
    judge = _judge(rows, labels, "bbox")
    if judge and overlaps is not None:
        true = np.array([each["class"] for each in labels])
        judge.computeIoU = lambda _, n: overlaps[rows[:, 5] == n][:most, true == n]
    return _matches(judge, most)


def match_keypoints(rows: Array, labels: Labels, most: int, sigmas: Sequence[float]) -> Matches:
    """The same by the similarity of their keypoints (OKS). A label also has those, and an area."""
    judge = _judge(rows, labels, "keypoints", kpt_oks_sigmas=list(sigmas))
    if judge:
        for each, row in zip(judge.cocoDt.dataset["annotations"], rows, strict=True):
            each["keypoints"] = row[6:].tolist()
        for each, label in zip(judge.cocoGt.dataset["annotations"], labels, strict=True):
            points = np.reshape(label["keypoints"], (-1, 3))
            each["keypoints"], each["area"] = points.ravel().tolist(), label["area"]
            each["num_keypoints"] = int(np.sum(points[:, 2] > 0))
    return _matches(judge, most)


@functools.cache
def coco_sigmas() -> list[float]:
    """How far each of a person's keypoints strays between COCO's annotators."""
    return list(Params(iouType="keypoints").kpt_oks_sigmas)


def mean_precision(images: Iterable[Matches]) -> tuple[float, float] | None:
    """Over overlaps from 0.5 to 0.95, and at 0.5. None if there is no true object."""
    by_class, params, curves = defaultdict(list), _params(), []
    for image in images:
        for number, matches in image.items():
            by_class[number].append(matches)
    for own in by_class.values():
        params.imgIds = list(range(len(own)))
        curve = np.asarray(native.COCOevalAccumulate(params, own)["precision"])
        if curve.min() >= 0:
            curves.append(curve.reshape(len(params.iouThrs), -1).mean(1))
    return (float(np.mean(curves)), float(np.mean(curves, 0)[0])) if curves else None


def _judge(rows: Array, labels: Labels, kind: str, **options: Any) -> Any:
    classes = sorted({*rows[:, 5].astype(int).tolist(), *(each["class"] for each in labels)})
    if not classes:
        return None
    truths = _objects(
        np.reshape([each["box"] for each in labels], (-1, 4)),
        classes,
        [{"category_id": each["class"], "iscrowd": int(each["crowd"])} for each in labels],
    )
    facts = [{"category_id": int(n), "score": score} for score, n in rows[:, 4:6].tolist()]
    answers = _objects(rows, classes, facts)
    judge = COCOeval_faster(
        truths, answers, kind, print_function=_silent, separate_eval=True, **options
    )
    judge.params.catIds = classes
    return judge


def _matches(judge: Any, most: int) -> Matches:
    if judge is None:
        return {}
    judge.params.areaRng, judge.params.maxDets = _params().areaRng, [most]
    judge.evaluate()
    return dict(zip(map(int, judge.params.catIds), judge._evalImgs_cpp, strict=True))


@functools.cache
def _params() -> Any:
    params = Params(iouType="bbox")
    params.areaRng, params.maxDets, params.catIds = [[-1e10, 1e10]], [MOST_BOXES], [0]
    return params


def _objects(rows: Array, classes: list[int], facts: list[dict[str, Any]]) -> Any:
    sized = np.hstack([rows[:, :2], rows[:, 2:4] - rows[:, :2]]).tolist()
    annotations = [
        {"id": number, "image_id": 0, "bbox": box, "area": box[2] * box[3], "iscrowd": 0} | fact
        for number, (box, fact) in enumerate(zip(sized, facts, strict=True), 1)
    ]
    categories = [{"id": number} for number in classes]
    dataset = {"images": [{"id": 0}], "categories": categories, "annotations": annotations}
    return COCO(dataset, print_function=_silent)


def _silent(*_: object) -> None:
    """The library would print its progress."""
