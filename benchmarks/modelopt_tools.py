"""Running NVIDIA ModelOpt, which some benchmarks compare with: `pip install --group rivals`."""

import contextlib
import io
import logging
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from trtforge.core.errors import UnsupportedError, explained
from trtforge.core.tensors import Arrays

Feeds = Callable[[], Iterator[Arrays]]


class Reader:
    """ONNX Runtime's CalibrationDataReader, with the methods that ModelOpt adds."""

    def __init__(self, feeds: Feeds) -> None:
        self._feeds = feeds
        self.rewind()

    def rewind(self) -> None:
        """Start again."""
        self._iterator = self._feeds()

    def get_next(self) -> Arrays | None:
        """The next batch, or None at the end."""
        return next(self._iterator, None)

    def get_first(self) -> Arrays:
        """The first batch, without moving on."""
        return next(self._feeds())


@contextlib.contextmanager
def sandbox(failure: str) -> Iterator[Path]:
    """ModelOpt writes files of fixed names into the working folder."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(scratch),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
        explained(failure, "Try another precision.", UnsupportedError),
    ):
        logging.disable(logging.CRITICAL)
        try:
            yield Path(scratch)
        finally:
            logging.disable(logging.NOTSET)
