"""COCO's mean average precision, from faster-coco-eval.

It matches one image at a time and sums up later, so that a bootstrap only repeats the sums.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster
from faster_coco_eval import faster_eval_api_cpp as native
from faster_coco_eval.core.cocoeval import Params

from trtforge.core.tensors import Array

Matches = dict[int, Any]


def match(found: Array, true: Array) -> Matches:
    """Rows are four corners and then a score and a class, or a class and whether it is a crowd."""
    classes = sorted({*found[:, 5].astype(int).tolist(), *true[:, 4].astype(int).tolist()})
    if not classes:
        return {}
    truths = _boxes(
        true, classes, [{"category_id": int(n), "iscrowd": int(c)} for *_, n, c in true]
    )
    answers = _boxes(found, classes, [{"category_id": int(n), "score": s} for *_, s, n in found])
    judge = COCOeval_faster(truths, answers, "bbox", print_function=_silent, separate_eval=True)
    judge.params.areaRng, judge.params.maxDets = _params().areaRng, _params().maxDets
    judge.evaluate()
    return dict(zip(classes, judge._evalImgs_cpp, strict=True))


def mean_precision(images: Iterable[Matches]) -> dict[str, float]:
    """Over IoU from 0.5 to 0.95, and at 0.5. Empty if there is no true box."""
    by_class, params, curves = defaultdict(list), _params(), []
    for image in images:
        for number, matches in image.items():
            by_class[number].append(matches)
    for own in by_class.values():
        params.imgIds = list(range(len(own)))
        curve = np.asarray(native.COCOevalAccumulate(params, own)["precision"])
        if curve.min() >= 0:
            curves.append(curve.reshape(len(params.iouThrs), -1).mean(1))
    return {"map": np.mean(curves), "map50": np.mean(curves, 0)[0]} if curves else {}


@functools.cache
def _params() -> Any:
    params = Params(iouType="bbox")
    params.areaRng, params.maxDets, params.catIds = [[-1e10, 1e10]], [100], [0]
    return params


def _boxes(rows: Array, classes: list[int], facts: list[dict[str, Any]]) -> Any:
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
