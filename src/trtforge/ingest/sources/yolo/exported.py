"""An ONNX file of Ultralytics, whose metadata says how it is fed and how it is read."""

import math
from typing import Any

from onnx import ModelProto

from trtforge.compiler.graph import edit
from trtforge.compiler.graph.walk import declared_inputs, nodes, producers
from trtforge.core.config.data import ImagePreprocess, Range
from trtforge.core.errors import explained
from trtforge.ingest.sources.exported import Exported, ExportInfo
from trtforge.ingest.sources.from_onnx import export_onnx
from trtforge.ingest.sources.onnx_metadata import read_metadata
from trtforge.ingest.sources.settings import ExportSettings
from trtforge.ingest.sources.yolo import TASKS
from trtforge.ingest.sources.yolo.nms import cut_nms
from trtforge.tasks import task_class
from trtforge.tasks.detection.layouts import MOST_BOXES

SIDES = ("height", "width")
FINEST_STRIDE = 8
CANDIDATES_IN_A_CELL = 1 + 1 / 4 + 1 / 16
"""For each cell of the finest grid, with those of the two coarser ones."""


def export_file(settings: ExportSettings) -> Exported:
    """The graph with its task, its classes, its size and its processing."""
    exported = export_onnx(settings)
    way_out = "Export it again with Ultralytics."
    with explained(f"cannot read Ultralytics' metadata in {settings.source}.", way_out):
        describe(exported.model, exported.info, keeps_nms=settings.task == "other")
    return exported


def describe(model: ModelProto, info: ExportInfo, keeps_nms: bool = False) -> None:
    """Fill in what the metadata and the graph say, and take any NMS out of the graph."""
    facts = read_metadata(model)
    info.task = TASKS[facts["task"]]
    size = facts.get("imgsz") or []
    sides = [size] * 2 if isinstance(size, int) else list(map(int, size))
    info.default_sizes = dict(zip(SIDES, sides, strict=False))
    if info.task == "classification":
        info.preprocess = ImagePreprocess(resize="stretch" if len({*sides}) > 1 else "crop")
        info.metadata["logits"], info.validates_on_split = False, True
        return
    _describe_head(model, facts, info)
    if (facts.get("args") or {}).get("nms") and info.postprocess["layout"] == "rows":
        batch = int(facts.get("batch", 1))
        if keeps_nms or not cut_nms(model, info, batch):
            # The graph has a copy of its NMS for each image of the batch that it was exported at.
            port, *_ = declared_inputs(model).values()
            edit.set_dims(model.graph.input[0], [batch, *(port.dims or ())[1:]])
    dims = next(iter(declared_inputs(model).values())).dims or ()
    is_open = not all(isinstance(side, int) for side in dims[2:])
    if is_open and info.preprocess and info.preprocess.resize == "letterbox":
        _open_sides(model, info, int(facts.get("stride", 32)))


def _describe_head(model: ModelProto, facts: dict[str, Any], info: ExportInfo) -> None:
    """Older releases do not say whether a head is end to end, so the operators decide."""
    operators = {node.op_type for node in nodes(model.graph)}
    is_detr = facts.get("head") == "RTDETRDecoder" or {"GridSample", "TopK"} <= operators
    has_nms = "NonMaxSuppression" in operators or (facts.get("args") or {}).get("nms")
    has_rows = bool(facts.get("end2end", "TopK" in operators) or (has_nms and not is_detr))
    part = task_class(info.task).part  # type: ignore[attr-defined]
    info.preprocess = ImagePreprocess(resize="stretch" if is_detr else "letterbox", antialias=False)
    info.postprocess = {
        "layout": "rows" if has_rows or is_detr else "yolov8",
        "box_format": "xyxy" if has_rows and not is_detr and part != "angles" else "cxcywh",
        "box_units": "fractions" if is_detr else "pixels",
        "scores": "probabilities",
    }
    if is_detr and _ends_with_scores(model):
        info.postprocess |= {"layout": "yolov8", "max_iou": 1}
    extra = int(part == "angles")
    if part == "keypoints" and "kpt_shape" in facts:
        info.postprocess["keypoint_shape"] = list(facts["kpt_shape"])
        extra = math.prod(facts["kpt_shape"])
    if part == "masks":
        extra = model.graph.output[-1].type.tensor_type.shape.dim[1].dim_value
    info.metadata |= {
        "objectness": False,
        "beside_boxes": part,
        "extra": extra,
        "scores_every_class": not (has_rows or is_detr),
        "scores_uncut_boxes": True,
    }


def _ends_with_scores(model: ModelProto) -> bool:
    """Older exports of RT-DETR give every class's score, in place of a score and a class."""
    made_by = producers(model.graph)
    node = made_by[model.graph.output[0].name]
    while node.op_type in ("Cast", "Identity"):
        node = made_by[node.input[0]]
    return node.op_type == "Concat" and len(node.input) == 2


def _open_sides(model: ModelProto, info: ExportInfo, stride: int) -> None:
    """Ultralytics pads an image for such a file only as far as the stride needs."""
    least, info.stride = stride, stride
    if any(node.op_type == "TopK" for node in nodes(model.graph)):  # It needs enough candidates.
        most = model.graph.output[0].type.tensor_type.shape.dim[1].dim_value or MOST_BOXES
        least *= math.ceil(FINEST_STRIDE * math.sqrt(most / CANDIDATES_IN_A_CELL) / stride)
    longest = max(info.default_sizes.values(), default=0)
    for name, side in info.default_sizes.items():
        has_room = min(info.default_sizes.values()) >= least and longest > least
        info.default_ranges[name] = Range(min=least if has_room else side, opt=side, max=side)
