"""An ONNX file, which needs no export."""

import ast
import contextlib
from pathlib import Path

from onnx import ModelProto

from trtforge.compiler.graph import files
from trtforge.ingest.sources.exported import Exported, ExportInfo
from trtforge.ingest.sources.settings import ExportSettings


def export_onnx(settings: ExportSettings) -> Exported:
    """The graph as it is, with any class names that it holds."""
    model = files.load(Path(settings.source).expanduser())
    return Exported(model, ExportInfo(classes=_named_classes(model)))


def _named_classes(model: ModelProto) -> list[list[str]]:
    """Ultralytics writes its class names into the file, as a Python dict."""
    with contextlib.suppress(KeyError, ValueError, SyntaxError, TypeError):
        names = ast.literal_eval({each.key: each.value for each in model.metadata_props}["names"])
        return [[str(names[number])] for number in range(len(names))]
    return []
