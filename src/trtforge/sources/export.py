"""Any source to ONNX."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path

from trtforge.graph import files
from trtforge.sources.exported import Exported, ExportInfo
from trtforge.sources.kinds import kind_of
from trtforge.sources.settings import ExportSettings


def export(settings: ExportSettings) -> Exported:
    """The graph, checked against its framework. Each framework is imported only when used."""
    kind = kind_of(settings.source)
    if kind == "onnx":
        return Exported(files.load(Path(settings.source).expanduser()), ExportInfo())
    with quietly():
        match kind:
            case "timm":
                from trtforge.sources.from_timm import export_timm as exporter
            case "hf":
                from trtforge.sources.from_hf import export_hf as exporter
            case "keras":
                from trtforge.sources.from_keras import export_keras as exporter
            case "pt2":
                from trtforge.sources.from_pt2 import export_pt2 as exporter
            case "module":
                from trtforge.sources.from_module import export_module as exporter
        return exporter(settings)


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
