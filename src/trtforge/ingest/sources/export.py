"""Any source to ONNX."""

import ast
import contextlib
import gc
import io
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path

from onnx import ModelProto

from trtforge.compiler.graph import files
from trtforge.ingest.sources.exported import Exported, ExportInfo
from trtforge.ingest.sources.kinds import kind_of
from trtforge.ingest.sources.settings import ExportSettings

OBJECTS_BETWEEN_COLLECTIONS = 100_000


def export(settings: ExportSettings) -> Exported:
    """The graph, checked against its framework. Each framework is imported only when used."""
    kind = kind_of(settings.source)
    if kind == "onnx":
        model = files.load(Path(settings.source).expanduser())
        return Exported(model, ExportInfo(classes=_named_classes(model)))
    with quietly(), _collecting_rarely():
        match kind:
            case "timm":
                from trtforge.ingest.sources.from_timm import export_timm as exporter
            case "hf":
                from trtforge.ingest.sources.from_hf import export_hf as exporter
            case "keras":
                from trtforge.ingest.sources.from_keras import export_keras as exporter
            case "pt2":
                from trtforge.ingest.sources.from_pt2 import export_pt2 as exporter
            case "module":
                from trtforge.ingest.sources.from_module import export_module as exporter
        return exporter(settings)


def _named_classes(model: ModelProto) -> list[list[str]]:
    """Ultralytics writes its class names into the file, as a Python dict."""
    with contextlib.suppress(KeyError, ValueError, SyntaxError, TypeError):
        names = ast.literal_eval({each.key: each.value for each in model.metadata_props}["names"])
        return [[str(names[number])] for number in range(len(names))]
    return []


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """The frameworks' exporters print at length."""
    with (
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        logging.disable(logging.CRITICAL)
        try:
            yield
        finally:
            logging.disable(logging.NOTSET)


@contextlib.contextmanager
def _collecting_rarely() -> Iterator[None]:
    """Importing a framework and tracing make millions of objects, few of which become garbage."""
    usual = gc.get_threshold()
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
