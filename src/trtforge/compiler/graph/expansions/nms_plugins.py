"""The NMS plugin nodes of TensorRT and mmdeploy, written around ONNX's NonMaxSuppression.

Each gives a fixed number of detections for an image: the best first, and then padding.
"""

import math
from dataclasses import dataclass

import numpy as np

from trtforge.compiler.graph.editor import Editor
from trtforge.compiler.graph.expansions.registry import MMDEPLOY, TENSORRT, expands
from trtforge.compiler.graph.values import END, FLOAT, INT32, INT64, Value, sizes


@dataclass
class _Rules:
    """What a plugin's attributes ask for. A threshold must be exceeded, as in ONNX."""

    max_detections: int
    score_threshold: float
    iou_threshold: float
    background: int
    class_agnostic: bool = False
    max_candidates: int = 0
    """How many of each class's best boxes are considered, or 0 for all."""
    inclusive_corners: bool = False
    """Whether a box is one pixel wider and higher than the distance between its corners."""


@dataclass
class _Detections:
    """Tensors of [batch, detections], and for the boxes a further axis. Padding holds any value."""

    is_real: Value
    boxes: Value
    scores: Value
    labels: Value
    indices: Value


@expands("EfficientNMS_TRT", "EfficientIdxNMS_TRT", domain=TENSORRT)
def efficient_nms(op: Editor, boxes: Value, scores: Value, anchors: Value = None) -> Value:
    """Write EfficientNMS, which may also decode its boxes and take its scores as logits."""
    threshold, has_logits = op.attribute("score_threshold", 0.5), op.attribute("score_activation")
    if has_logits and 0 < threshold < 1:
        threshold = math.log(threshold / (1 - threshold))
    elif has_logits:
        threshold = math.inf if threshold >= 1 else -math.inf
    rules = _Rules(
        max_detections=op.attribute("max_output_boxes", 100),
        score_threshold=_just_below(threshold),
        iou_threshold=max(0.0, _just_below(op.attribute("iou_threshold", 0.5))),
        background=op.attribute("background_class", -1),
        class_agnostic=bool(op.attribute("class_agnostic")),
    )
    corners = _decoded(op, op.Reshape(boxes, [0, 0, -1, 4]), anchors)
    found = _suppress(op, corners, op.Reshape(scores, [0, 0, -1]), rules, _is_shared(boxes))
    probabilities = op.Sigmoid(found.scores) if has_logits else found.scores
    return _typed(
        op,
        (_count(op, found), INT32),
        (_padded_boxes(op, found, clip=False), FLOAT),
        (op.Where(found.is_real, probabilities, 0.0), FLOAT),
        (op.Where(found.is_real, found.labels, 0), INT32),
        (op.Where(found.is_real, found.indices, -1), INT32),
    )


@expands("BatchedNMS_TRT", "BatchedNMSDynamic_TRT", domain=TENSORRT)
def batched_nms(op: Editor, boxes: Value, scores: Value) -> Value:
    """Write TensorRT's BatchedNMS, whose labels are floats."""
    in_pixels = not op.attribute("isNormalized", 1)
    rules = _Rules(
        max_detections=op.attribute("keepTopK", 0),
        score_threshold=op.attribute("scoreThreshold", 0.0),
        iou_threshold=op.attribute("iouThreshold", 0.0),
        background=op.attribute("backgroundLabelId", -1),
        max_candidates=op.attribute("topK", 0),
        inclusive_corners=in_pixels and bool(op.attribute("caffeSemantics", 1)),
    )
    if rules.max_detections <= 0:
        return None
    is_shared = _is_shared(boxes) or bool(op.attribute("shareLocation"))
    corners, scores = op.Reshape(boxes, [0, 0, -1, 4]), op.Reshape(scores, [0, 0, -1])
    found = _suppress(op, corners, scores, rules, is_shared)
    return _typed(
        op,
        (_count(op, found), INT32),
        (_padded_boxes(op, found, clip=op.attribute("clipBoxes", 1)), FLOAT),
        (op.Where(found.is_real, found.scores, 0.0), FLOAT),
        (op.Where(found.is_real, found.labels, -1), FLOAT),
    )


@expands("TRTBatchedNMS", domain=MMDEPLOY)
def mmdeploy_nms(op: Editor, boxes: Value, scores: Value) -> Value:
    """Write mmdeploy's NMS, which gives each score beside its box."""
    rules = _Rules(
        max_detections=op.attribute("keep_topk", 0),
        score_threshold=op.attribute("score_threshold", 0.0),
        iou_threshold=op.attribute("iou_threshold", 0.0),
        background=op.attribute("background_label_id", -1),
        max_candidates=op.attribute("topk", 0),
    )
    if rules.max_detections <= 0:
        return None
    found = _suppress(op, boxes, scores, rules, _is_shared(boxes))
    corners = _padded_boxes(op, found, clip=op.attribute("clip_boxes", 1))
    column = op.Unsqueeze(op.Where(found.is_real, found.scores, 0.0), [2])
    # Where each class has its own boxes, they are counted class by class.
    box_class = op.Mod(found.labels, op.size(boxes, 2))
    indices = op.Add(found.indices, op.Mul(box_class, op.size(boxes, 1)))
    return _typed(
        op,
        (op.Concat(corners, column, axis=2), FLOAT),
        (op.Where(found.is_real, found.labels, -1), INT64),
        (op.Where(found.is_real, indices, -1), INT64),
    )


@expands("GatherTopk", domain=MMDEPLOY)
def gather_rows(op: Editor, x: Value, indices: Value) -> Value:
    """Write the gather with which mmdeploy takes each image's best candidates."""
    if not (shape := sizes(indices)):
        return None
    rank = len(shape)
    return op.GatherND(x, op.Unsqueeze(op.Cast(indices, to=INT64), [rank]), batch_dims=rank - 1)


def _just_below(threshold: float) -> float:
    """EfficientNMS counts a value that equals its threshold, and ONNX does not."""
    return float(np.nextafter(np.float32(threshold), np.float32(-np.inf)))


def _is_shared(boxes: Value) -> bool:
    """Return whether all classes are known to have the same boxes."""
    shape = sizes(boxes) or []
    return len(shape) == 3 or shape[2:] == [1, 4]


def _decoded(op: Editor, boxes: Value, anchors: Value) -> Value:
    """Return the corners of EfficientNMS's boxes, which may be relative to anchors."""

    def halves(four: Value) -> tuple[Value, Value]:
        return op.Slice(four, [0], [2], [3]), op.Slice(four, [2], [4], [3])

    def ordered(four: Value) -> Value:
        return op.Concat(op.Min(*halves(four)), op.Max(*halves(four)), axis=3)

    if anchors is not None:
        anchors = op.Reshape(anchors, op.Concat([-1], op.size(boxes, 1), [1, 4], axis=0))
    if not op.attribute("box_coding"):
        return boxes if anchors is None else op.Add(ordered(boxes), ordered(anchors))
    centre, size = halves(boxes)
    if anchors is not None:
        anchor_centre, anchor_size = halves(anchors)
        centre = op.Add(op.Mul(centre, anchor_size), anchor_centre)
        size = op.Mul(op.Exp(size), anchor_size)
    half = op.Mul(size, 0.5)
    return op.Concat(op.Sub(centre, half), op.Add(centre, half), axis=3)


def _suppress(
    op: Editor, boxes: Value, scores: Value, rules: _Rules, is_shared: bool
) -> _Detections:
    """Suppress among boxes [batch, boxes, 1 or classes, 4] with scores [batch, boxes, classes]."""
    if not is_shared:
        boxes = op.Expand(boxes, op.Concat(op.Shape(scores), [4], axis=0))
    rivals = op.Add(boxes, [0.0, 0.0, 1.0, 1.0]) if rules.inclusive_corners else boxes
    candidates = scores
    if rules.background >= 0:
        candidates = _without_class(op, scores, rules.background)
        rivals = rivals if is_shared else _without_class(op, rivals, rules.background)
    if rules.max_candidates > 0:
        candidates = _best_of_each_class(op, candidates, rules.max_candidates)
    kept = _kept(op, rivals, candidates, rules, is_shared)
    table = _by_image(op, kept, candidates, rules.max_detections)
    is_real = op.GreaterOrEqual(op.Gather(table, 0, axis=2), 0)
    indices, labels = (op.Max(op.Gather(table, column, axis=2), 0) for column in (0, 1))
    if rules.background >= 0:
        labels = op.Add(labels, op.Cast(op.GreaterOrEqual(labels, rules.background), to=INT64))
    at = op.Concat(op.Unsqueeze(indices, [2]), op.Unsqueeze(labels, [2]), axis=2)
    corners = op.GatherND(boxes, op.Mul(at, [1, 0]) if is_shared else at, batch_dims=1)
    return _Detections(is_real, corners, op.GatherND(scores, at, batch_dims=1), labels, indices)


def _without_class(op: Editor, x: Value, label: int) -> Value:
    after = op.Slice(x, [label + 1], [END], [2])
    return op.Concat(op.Slice(x, [0], [label], [2]), after, axis=2) if label else after


def _best_of_each_class(op: Editor, scores: Value, count: int) -> Value:
    best, _ = op.TopK(scores, op.Min(op.size(scores, 1), count), axis=1, outputs=2)
    return op.Where(op.GreaterOrEqual(scores, op.ReduceMin(best, [1])), scores, -np.inf)


def _kept(op: Editor, boxes: Value, scores: Value, rules: _Rules, is_shared: bool) -> Value:
    """Return a row of image, box and class for each detection that suppression leaves."""
    limits = [rules.max_detections], [rules.iou_threshold], [rules.score_threshold]
    classes = op.size(scores, 2)

    def suppressed(rivals: Value, by_class: Value) -> list[Value]:
        rows = op.NonMaxSuppression(rivals, by_class, *limits)
        return [op.Gather(rows, [column], axis=1) for column in range(3)]

    if rules.class_agnostic and is_shared:  # A box's best class suppresses its others.
        best = op.Unsqueeze(op.ReduceMax(scores, [2], keepdims=0), [1])
        image, _, box = suppressed(op.Squeeze(boxes, [2]), best)
        label = op.GatherND(op.ArgMax(scores, axis=2), op.Concat(image, box, axis=1))
    elif rules.class_agnostic:
        image, _, pair = suppressed(op.Reshape(boxes, [0, -1, 4]), op.Reshape(scores, [0, 1, -1]))
        box, label = op.Div(pair, classes), op.Mod(pair, classes)
    elif is_shared:
        by_class = op.Transpose(scores, perm=[0, 2, 1])
        image, label, box = suppressed(op.Squeeze(boxes, [2]), by_class)
    else:  # Each class of each image is suppressed as an image of its own.
        count = op.size(scores, 1)
        rivals = op.Transpose(boxes, perm=[0, 2, 1, 3])
        by_class = op.Transpose(scores, perm=[0, 2, 1])
        pair, _, box = suppressed(
            op.Reshape(rivals, op.Concat([-1], count, [4], axis=0)),
            op.Reshape(by_class, op.Concat([-1, 1], count, axis=0)),
        )
        image, label = op.Div(pair, classes), op.Mod(pair, classes)
    return op.Concat(image, box, label, axis=1)


def _by_image(op: Editor, kept: Value, scores: Value, most: int) -> Value:
    """Return the box and class of each image's best rows as [batch, most, 2], padded with -1."""
    _, order = op.TopK(op.GatherND(scores, kept), op.size(kept, 0), outputs=2)
    rows = op.Gather(kept, order)
    image = op.Gather(rows, [0], axis=1)
    so_far = op.CumSum(op.Cast(op.Equal(image, op.count(scores, 0)), to=INT64), 0)
    # Rows past an image's limit all go to one spare slot, which is then cut off.
    slot = op.Min(op.Sub(op.GatherElements(so_far, image, axis=1), 1), most)
    empty = op.Expand(-1, op.Concat(op.size(scores, 0), [most + 1, 2], axis=0))
    table = op.ScatterND(empty, op.Concat(image, slot, axis=1), op.Gather(rows, [1, 2], axis=1))
    return op.Slice(table, [0], [most], [1])


def _count(op: Editor, found: _Detections) -> Value:
    """Return each image's number of detections: a column, unless the graph declares a vector."""
    is_vector = len(sizes(op.node.outputs[0]) or ()) == 1
    return op.ReduceSum(op.Cast(found.is_real, to=INT64), [1], keepdims=int(not is_vector))


def _padded_boxes(op: Editor, found: _Detections, clip: bool) -> Value:
    corners = op.Clip(found.boxes, 0.0, 1.0) if clip else found.boxes
    return op.Where(op.Unsqueeze(found.is_real, [2]), corners, 0.0)


def _typed(op: Editor, *results: tuple[Value, int]) -> tuple[Value, ...]:
    """Cast each result to the type that the graph gives that output, or else to its usual type."""
    return tuple(
        op.Cast(result, to=int(output.dtype or usual))
        for output, (result, usual) in zip(op.node.outputs, results, strict=False)
    )
