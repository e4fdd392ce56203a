"""Progress, through the `trtforge` logger."""

import logging
import os
import sys

LEVEL = "TRTFORGE_LOG"
log = logging.getLogger("trtforge")


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        kind = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        # Looked up each time: a progress bar puts its own stream there.
        print(kind + record.getMessage(), file=sys.stderr, flush=True)


def show_progress(level: str | None = None) -> None:
    """Write it to standard error. The processes that this one starts inherit the level."""
    os.environ[LEVEL] = (level or os.environ.get(LEVEL) or "INFO").upper()
    log.setLevel(logging.getLevelNamesMapping().get(os.environ[LEVEL], logging.INFO))
    log.handlers, log.propagate = [_Lines()], False
