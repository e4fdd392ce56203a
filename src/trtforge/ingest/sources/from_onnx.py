"""An ONNX file, which needs no export."""

import ast
import contextlib
from pathlib import Path

from onnx import ModelProto

from trtforge.compiler.graph import files
from trtforge.core.config.data import ImagePreprocess
from trtforge.ingest.sources import paddle_ocr
from trtforge.ingest.sources.exported import Exported, ExportInfo
from trtforge.ingest.sources.settings import ExportSettings

BESIDE_BOXES = {"segment": "masks", "pose": "keypoints", "obb": "angles"}


def export_onnx(settings: ExportSettings) -> Exported:
    """The graph as it is, with the class names and the task that Ultralytics writes into it."""
    model = files.load(Path(settings.source).expanduser())
    info = ExportInfo(classes=_named_classes(model))
    task = {each.key: each.value.strip("'\"") for each in model.metadata_props}.get("task")
    if task == "classify":  # Ultralytics crops the centre, and only scales the pixels to 0..1.
        info.task, info.preprocess = "classification", ImagePreprocess(resize="crop")
    elif task in ("detect", "segment", "pose", "obb"):
        info.metadata |= {"objectness": False, "beside_boxes": BESIDE_BOXES.get(task)}
    paddle_ocr.describe(model, info)
    return Exported(model, info)


def _named_classes(model: ModelProto) -> list[list[str]]:
    """Ultralytics writes its class names into the file, as a Python dict."""
    with contextlib.suppress(KeyError, ValueError, SyntaxError, TypeError):
        names = ast.literal_eval({each.key: each.value for each in model.metadata_props}["names"])
        return [[str(names[number])] for number in range(len(names))]
    return []
