"""An ONNX file, which needs no export."""

from pathlib import Path

from onnx import ModelProto

from trtforge.compiler.graph import files
from trtforge.ingest.sources import paddle_ocr
from trtforge.ingest.sources.exported import Exported, ExportInfo
from trtforge.ingest.sources.onnx_metadata import named_classes, read_metadata
from trtforge.ingest.sources.settings import ExportSettings

LICENSE_KEYS = ("license", "model_license")


def export_onnx(settings: ExportSettings) -> Exported:
    """The graph as it is, with what its metadata says."""
    model = files.load(Path(settings.source).expanduser())
    paddle_ocr.describe(model, info := read_info(model))
    return Exported(model, info)


def read_info(model: ModelProto) -> ExportInfo:
    """The class names and the licence that a file's metadata holds, if it holds any."""
    metadata = read_metadata(model)
    licence = next((str(metadata[key]) for key in LICENSE_KEYS if metadata.get(key)), None)
    return ExportInfo(classes=named_classes(metadata), license=licence)
