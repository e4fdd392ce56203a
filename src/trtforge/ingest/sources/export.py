"""Any source to ONNX."""

import contextlib
import gc
import io
import logging
import warnings
from collections.abc import Iterator

from trtforge.ingest.sources import find_source
from trtforge.ingest.sources.exported import Exported
from trtforge.ingest.sources.settings import ExportSettings

OBJECTS_BETWEEN_COLLECTIONS = 100_000


def export(settings: ExportSettings) -> Exported:
    """The graph, checked against its framework. Each framework is imported only when used."""
    with quietly(), _collecting_rarely():
        return find_source(settings.source).export(settings)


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
