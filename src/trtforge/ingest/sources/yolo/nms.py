"""Taking the NMS out of a file that Ultralytics exported with `nms=True`.

That NMS cannot run in an engine, and fits one batch size. trtforge's own does the same for any. The
metadata does not hold its settings, so they are found by running it on made-up heads, and it is
taken out only if trtforge's then keeps the same boxes.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
from onnx import ModelProto, helper, numpy_helper

from trtforge.compiler.graph import edit
from trtforge.compiler.graph.session import Session
from trtforge.compiler.graph.walk import producers
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.core.tensors import Array, is_float
from trtforge.ingest.sources.exported import ExportInfo
from trtforge.tasks import task_class
from trtforge.tasks.detection.decoding import select, suppress

CROWD = 120
"""So many boxes of a made-up head overlap each other, by every amount."""
MARGIN = 0.004
"""A score this much over or under a threshold stays so in 16 bits."""


def cut_nms(model: ModelProto, info: ExportInfo, batch: int) -> bool:
    """End the graph at its head, and put the NMS's settings in `info`. False if that is unsafe."""
    if (name := _head_of(model)) is None:
        return False
    first, output = model.graph.input[0], model.graph.output[0].name
    channels, sides = first.type.tensor_type.shape.dim[1].dim_value, info.default_sizes
    feed = {first.name: np.zeros((batch, channels, sides["height"], sides["width"]))}
    cut = _up_to(model, name)
    head = Session(cut)(feed)[output][0]
    rest = _after(model, name, head)
    thresholds, run = sorted(_fractions(rest)), Session(rest)
    trials = list(_made_up_heads(head, len(info.classes), min(sides.values()), thresholds))
    wanted = [run(feed | {name: np.stack([each] * batch)})[output][0] for each in trials]
    formats = ["cxcywh"] if info.task == "oriented-detection" else ["xyxy", "cxcywh"]
    for least, max_iou, any_class, box_format in product(
        thresholds, thresholds, (False, True), formats
    ):
        postprocess = {"layout": "yolov8", "box_format": box_format, "max_iou": max_iou}
        metadata = {"least_score": least, "suppresses_any_class": any_class}
        metadata |= {"most_boxes": len(wanted[0])}
        task = _reading(info, postprocess, metadata)
        if all(_keeps(task, *pair) for pair in zip(trials, wanted, strict=True)):
            model.CopyFrom(cut)
            info.postprocess |= postprocess
            info.metadata |= metadata
            info.notes.append(
                f"The file's NMS (conf {least:g}, iou {max_iou:g}) runs after the engine, which "
                f"gives the raw head. `task: other` keeps it in the graph."
            )
            return True
    return False


def _head_of(model: ModelProto) -> str | None:
    """The last tensor that is joined from boxes and scores, and then turned to have rows."""
    made_by, found = producers(model.graph), None
    for node in (node for node in model.graph.node if node.op_type == "Transpose"):
        source = made_by.get(node.input[0])
        order = next((list(each.ints) for each in node.attribute if each.name == "perm"), None)
        if source and source.op_type == "Concat" and order == [0, 2, 1]:
            found = node.input[0]
    return found


def _up_to(model: ModelProto, head: str) -> ModelProto:
    """A copy whose first output is the head, under that output's name."""
    cut = edit.copy(model)
    output = cut.graph.output[0]
    own, output.name = output.name, head
    edit.set_dims(output, [None] * 3)
    edit.prune(cut.graph)
    edit.rename(cut.graph, {head: own})
    if kind := edit.element_types(_without_outputs(cut)).get(own):  # It may have 16 bits.
        output.type.tensor_type.elem_type = kind
    return cut


def _without_outputs(model: ModelProto) -> ModelProto:
    bare = edit.copy(model)
    del bare.graph.output[:]
    return bare


def _after(model: ModelProto, name: str, head: Array) -> ModelProto:
    """A copy that takes the head as an input, and gives only its first output."""
    rest = edit.copy(model)
    edit.set_nodes(rest.graph, [node for node in rest.graph.node if name not in node.output])
    kind = helper.np_dtype_to_tensor_dtype(head.dtype)
    rest.graph.input.append(helper.make_tensor_value_info(name, kind, [None, *head.shape]))
    del rest.graph.output[1:]
    edit.forget_shapes(rest)
    edit.prune(rest.graph)
    return rest


def _fractions(model: ModelProto) -> set[float]:
    """The single numbers from 0 to 1 that a graph compares with, or gives to its NMS."""
    graph, made_by = model.graph, producers(model.graph)
    tensors = {each.name: each for each in graph.initializer}
    tensors |= {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}
    found = set()
    for node in graph.node:
        is_test = node.op_type.startswith(("Greater", "Less", "NonMaxSuppression"))
        for name in node.input if is_test else ():
            while name not in tensors and name in made_by and made_by[name].op_type == "Cast":
                name = made_by[name].input[0]
            if name in tensors and tensors[name].data_type:
                value = numpy_helper.to_array(tensors[name])
                if value.size == 1 and is_float(value.dtype) and 0 <= value.item() <= 1:
                    found.add(float(str(value.ravel()[0])))  # As it was typed, such as 0.7.
    return found


def _made_up_heads(
    like: Array, classes: int, side: int, thresholds: list[float]
) -> Iterator[Array]:
    """One for each threshold, with a box just over it and one just under. Then some crowds."""
    for threshold in thresholds:
        head = np.zeros_like(like)
        head[:4, :2] = np.array([[0.1, 0.1, 0.2, 0.2], [0.7, 0.7, 0.8, 0.8]]).T * side
        head[4, :2] = threshold * (1 + MARGIN), threshold * (1 - MARGIN)
        yield head
    random, count = np.random.default_rng(0), min(CROWD, like.shape[1])
    for spread in (0.02, 0.1, 0.2):
        head = np.zeros_like(like)
        corners = random.uniform(-spread, spread, (count, 4)) + np.array([0.25, 0.25, 0.7, 0.7])
        head[:4, :count] = np.rint(corners.T * side * 8) / 8
        own = random.integers(min(classes, 2), size=count)
        head[4 + own, np.arange(count)] = np.linspace(0.999, 0.5, count)
        yield head


def _reading(info: ExportInfo, postprocess: dict[str, Any], metadata: dict[str, Any]) -> Any:
    head = {"transposed": True, "count": len(info.classes)}
    preprocessing = Preprocessing(kind="image", inputs=[], outputs={"boxes": "head"})
    preprocessing.postprocess = info.postprocess | postprocess
    preprocessing.metadata = info.metadata | metadata | head
    return task_class(info.task)(preprocessing)


def _keeps(task: Any, head: Array, rows: Array) -> bool:
    """Whether the task keeps the same candidates as the file, which their scores identify."""
    ours = suppress(task, select(task, {"head": head}, (1, 1), 0))[:, 4]
    return np.array_equal(ours, -np.sort(-rows[rows[:, 4] > 0, 4]))
