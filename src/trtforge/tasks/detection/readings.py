"""How a detector's outputs are to be read, decided from all images and any labels.

A reading is a copy of the task with one choice of layout, box format, units and activation.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from trtforge.core.config.data import IMAGENET
from trtforge.core.errors import TrtforgeError
from trtforge.core.tensors import Arrays
from trtforge.tasks.data import TaskData
from trtforge.tasks.detection.labels import Coco, Yolo
from trtforge.tasks.detection.layouts import SUPPRESSED, YOLO
from trtforge.tasks.detection.outputs import find_outputs, unknown_last_logit
from trtforge.tasks.detection.settings import BoxTask
from trtforge.tasks.detection.survey import Survey
from trtforge.tasks.item import Item

Labels = Coco | Yolo | None
KEYS = ("layout", "box_format", "box_units", "scores")
BEFORE_CLASSES = {"yolov8": 4, "yolov5": 5}
FORMATS = ("xyxy", "yxyx", "xywh", "cxcywh")
LARGEST_FRACTION = 2
CLEAR_LEAD = 0.1  # In map50.
GOOD_SCORE = 0.7  # No wrong format of the boxes reaches this map50.
REVERSED_SHARE = 0.25
LEAST_FOLLOWERS = 3
MANY_FOLLOWERS = 12  # So many are needed to put y first in a model that does not look like one.
FEW = 4  # So many images confirm what the outputs' names say.


def settle(task: BoxTask, data: TaskData, items: Sequence[Item], labels: Labels) -> None:
    """Fill in what `postprocess` leaves open. If two readings fit, refuse, and show both."""
    given, outputs = task.options.model_dump(exclude_none=True), data.run(items[0].value)
    count = len(task.preprocessing.classes) or (labels.count if labels else None)
    task.find_parts(outputs, count)
    if task.options.layout == "queries" and "scores" in task.preprocessing.outputs:
        data.guess_preprocess(resize="stretch", **IMAGENET.model_dump(include={"mean", "std"}))
        return  # They have masks and no boxes, so nothing is left to read in another way.
    task.options.layout = layout = find_outputs(task, outputs, count)
    pixels = IMAGENET.model_dump(include={"mean", "std"}) if layout == "queries" else {}
    resize = "letterbox" if layout in YOLO else "stretch"
    data.guess_preprocess(**{"resize": resize, "mean": [0], "std": [1]} | pixels)
    is_detr = [*outputs][:2] == ["logits", "pred_boxes"]  # As transformers names them.
    surveyed = items[:FEW] if is_detr else items
    survey = Survey(task, data, [] if given.keys() >= {*KEYS} else surveyed)
    if layout in BEFORE_CLASSES:
        chosen = _head(task, survey, labels, outputs, "layout" in given)
    else:
        chosen = _reading(task, survey, layout)
    # A spare category in the labels makes the logit for no object look like one more class.
    is_known = task.metadata.no_object or task.metadata.takes_sigmoid
    is_counted_by_labels = not (task.preprocessing.classes or is_known)
    if layout == "queries" and is_counted_by_labels and survey.last_logit_leads(chosen):
        raise unknown_last_logit()
    if not is_detr:
        chosen = _best_by_labels(chosen, survey, labels, given)
    if "box_format" not in given:
        _refuse_reversed_corners(chosen, survey)
        if labels is None and chosen.options.box_format == "xyxy":
            chosen.options.box_format = _corner_order(chosen, survey, data)
    task.options, task.metadata = chosen.options, chosen.metadata
    if task.options.max_iou is not None and task.options.layout not in SUPPRESSED:
        raise TrtforgeError(
            f"postprocess.max_iou has no effect: the layout {task.options.layout} needs no NMS.",
            "Remove it.",
        )
    found = [f"{key}: {getattr(task.options, key)}" for key in KEYS if key not in given]
    if found and not is_detr:
        data.note(f"The outputs were read as `postprocess: {{{', '.join(found)}}}`.")


def _changed(task: BoxTask, **options: Any) -> BoxTask:
    reading = copy.copy(task)
    reading.options = task.options.model_copy(update=options)
    reading.metadata = task.metadata.model_copy()
    return reading


def _reading(task: BoxTask, survey: Survey, layout: str, count: int | None = None) -> BoxTask:
    """With this layout, and the activation, format and units that then suit the outputs."""
    reading = _changed(task, layout=layout)
    options, metadata = reading.options, reading.metadata
    metadata.count = metadata.count if count is None else count
    metadata.transposed &= layout != "rows"
    options.scores = options.scores or ("logits" if survey.has_logits(reading) else "probabilities")
    metadata.logits = options.scores == "logits"
    is_centred = layout in ("queries", *BEFORE_CLASSES) or task.part == "angles"
    options.box_format = options.box_format or ("cxcywh" if is_centred else "xyxy")
    if options.box_units is None:
        reaches = abs(survey.best_boxes(reading)).max(1)
        is_small = reaches.size and np.median(reaches) <= LARGEST_FRACTION
        options.box_units = "fractions" if is_small else "pixels"
    return reading


def _head(
    task: BoxTask, survey: Survey, labels: Labels, outputs: Arrays, is_given: bool
) -> BoxTask:
    """One output holds everything. Its fifth value is a first class, or says if it is an object."""
    if survey.could_be_rows and not is_given:
        return _reading(task, survey, "rows")
    usual, named = task.options.layout or "", len(task.preprocessing.classes)
    width = task.output("boxes", outputs).shape[-2 if task.metadata.transposed else -1]
    rooms = {
        layout: width - before - task.metadata.extra for layout, before in BEFORE_CLASSES.items()
    }
    if is_given or task.metadata.objectness is not None:
        known = usual if is_given else "yolov5" if task.metadata.objectness else "yolov8"
        rooms = {known: rooms[known]}
    # Any values beyond the named classes are keypoints or mask coefficients.
    readings = {
        layout: _reading(task, survey, layout, min(named or room, room))
        for layout, room in rooms.items()
        if room > 0
    }
    possible = [layout for layout in readings if named <= rooms[layout]]
    if not possible:
        raise task.misfit(f"its head has no room for {named or 'any'} classes", outputs)
    if len(readings) == 1 or rooms[usual] == named:
        return readings[usual if usual in possible else possible[0]]
    plausible = [layout for layout in readings if survey.is_plausible(readings[layout])]
    if len(possible) == 1 and plausible != ["yolov5"]:
        return readings[possible[0]]
    if len(possible) == 2:
        scores = {layout: survey.score(readings[layout], labels) for layout in possible}
        worse, better = sorted(scores, key=scores.__getitem__)
        if scores[better] - scores[worse] >= CLEAR_LEAD:
            return readings[better]
        count = named or (labels.count if labels else None)
        if len(plausible) == 1 and (plausible == [usual] or rooms[plausible[0]] == count):
            return readings[plausible[0]]
        has_extras = usual == "yolov8" and 0 < named < rooms["yolov5"]
        if len(plausible) != 1 and (rooms[usual] == count or has_extras):
            return readings[usual]
    raise TrtforgeError(
        f"the model's head has {width} values for each box, which could be YOLOv8's with "
        f"{rooms['yolov8']} classes, or YOLOv5's with an object score and {rooms['yolov5']}.",
        "Set `postprocess: {layout: yolov8}` or `postprocess: {layout: yolov5}`, and list the "
        "model's own classes under `classes`.",
    )


def _best_by_labels(
    reading: BoxTask, survey: Survey, labels: Labels, given: Mapping[str, Any]
) -> BoxTask:
    """The usual reading, unless the labels clearly prefer another format, or NMS to none."""
    if labels is None:
        return reading
    score, options = survey.score(reading, labels), reading.options
    others = {"dense": ["queries"], "queries": ["dense"]}.get(options.layout or "", [])
    choices: dict[str, Sequence[str]] = {
        "box_format": FORMATS if score < GOOD_SCORE else (),
        "layout": () if reading.metadata.no_object else others,
    }
    for key, values in choices.items():
        least = score + CLEAR_LEAD
        for value in values if key not in given else ():
            other = _changed(reading, **{key: value})
            if (own := survey.score(other, labels)) >= least:
                reading, score, least = other, own, own
    return reading


def _corner_order(reading: BoxTask, survey: Survey, data: TaskData) -> Literal["xyxy", "yxyx"]:
    """With no labels, the order shows in the values that follow a sideways shift of an image."""
    x_first, y_first = survey.followers(reading)
    preprocessing = reading.preprocessing
    # These are the marks of TensorFlow's detectors, most of which put y first.
    is_tensorflow = (
        preprocessing.channels_last or "detection_boxes" in preprocessing.outputs["boxes"]
    )
    if x_first >= max(LEAST_FOLLOWERS, 2 * y_first + 1):
        return "xyxy"
    suggests_y = y_first >= max(LEAST_FOLLOWERS, 2 * x_first + 1)
    if suggests_y and (is_tensorflow or y_first >= MANY_FOLLOWERS + 4 * x_first):
        return "yxyx"
    unknown = "with no labels, the images do not show whether x or y comes first in a box"
    way_out = "Set `postprocess: {box_format: xyxy}` or `postprocess: {box_format: yxyx}`."
    if is_tensorflow or suggests_y:
        raise TrtforgeError(f"{unknown}.", way_out)
    data.note(f"x was taken to come first, as in PyTorch's detectors: {unknown}. {way_out}")
    return "xyxy"


def _refuse_reversed_corners(reading: BoxTask, survey: Survey) -> None:
    boxes = survey.best_boxes(reading)
    if reading.options.box_format not in ("xyxy", "yxyx") or not len(boxes):
        return
    if (boxes[:, 2:] < boxes[:, :2]).any(1).mean() > REVERSED_SHARE:
        raise TrtforgeError(
            "the model's boxes are not two corners, since many would end before they begin. They "
            "could be a centre and a size, or a corner and a size.",
            "Set `postprocess: {box_format: cxcywh}` or `postprocess: {box_format: xywh}`.",
        )
