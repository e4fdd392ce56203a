"""The errors that reach users. Each names the thing, the cause and the way out."""

import copy
import difflib
import errno
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Self

FREE_UP = "Memory or disk space ran out. Free some and run again."
FAILED_NODE = re.compile(r"while running (\w+) node\. Name:'(.*?)' Status Message: (.*)")
EXHAUSTION = re.compile(
    "out.?of.?memory|bad_alloc|(failed to|cannot) allocate|no space left|disk quota|file too large",
    re.IGNORECASE,
)


class TrtforgeError(Exception):
    """A fault that the user can act on. It is printed with no traceback.

    Code that needs a part of the message reads an attribute, and never parses the text.

    Attributes:
        summary: The first of the message's lines, which says what failed.
        cause: What another library reported, on one line. It is empty if none did.
        node: The name of the graph's node at which ONNX Runtime failed, if it named one.
    """

    def __init__(self, *lines: str, cause: str = "", node: str | None = None) -> None:
        super().__init__("\n".join(line for line in lines if line))
        self.summary, self.cause, self.node = next(filter(None, lines), ""), cause, node

    def about(self, subject: str) -> Self:
        """Return the same error, with `subject` at the start of its message."""
        error = copy.copy(self)
        error.args, error.summary = (f"{subject}: {self}",), f"{subject}: {self.summary}"
        return error


class UnsupportedError(TrtforgeError):
    """This model or runtime cannot do it, and a second try would not help: a cell's result."""


class NoRuntimeError(TrtforgeError):
    """TensorRT does not start on this machine, whatever the model."""


class ExhaustedError(TrtforgeError):
    """Memory or disk ran out, which says nothing about the model: never a cell's result."""


class GraphError(TrtforgeError):
    """ONNX Runtime refuses the graph."""


class RunError(GraphError):
    """The graph loaded, but does not run on these inputs."""


class GateClosedError(TrtforgeError):
    """Some model has no engine to ship at some batch size. `problems` has the reasons."""

    problems: list[str]


@contextmanager
def explained(what: str, way_out: str, kind: type[TrtforgeError] = TrtforgeError) -> Iterator[None]:
    """Turn whatever another library raises into an error of ours.

    Running out of memory or disk passes through, so that it is never stored as a result.
    """
    try:
        yield
    except (TrtforgeError, MemoryError):
        raise
    except Exception as error:
        cause, failed = brief(error), FAILED_NODE.search(_root_cause(error)[1])
        if is_exhaustion(str(error)):
            kind, way_out = ExhaustedError, FREE_UP
        elif isinstance(error, OSError):  # It says nothing about what the model or runtime can do.
            kind = TrtforgeError
        raise kind(what, cause, way_out, cause=cause, node=failed[2] if failed else None) from error


def for_users(error: Exception) -> TrtforgeError:
    """Return any exception as the message that a command ends with."""
    if isinstance(error, TrtforgeError):
        return error
    full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    if full or isinstance(error, MemoryError):
        return ExhaustedError(brief(error), FREE_UP)
    if isinstance(error, OSError):
        return TrtforgeError(str(error))
    return TrtforgeError(
        brief(error), "This is a fault in trtforge. Set TRTFORGE_TRACEBACK=1 to see where."
    )


def is_exhaustion(message: str) -> bool:
    """Return whether a library's message says that memory or disk ran out."""
    return EXHAUSTION.search(message) is not None


def brief(error: BaseException) -> str:
    """Return the root cause of an exception, on one line."""
    kind, text = _root_cause(error)
    if node := FAILED_NODE.search(text):
        return f'Node "{node[2]}" ({node[1]}): {node[3][:400]}'
    return f"{kind}: {text[:500]}"


def _root_cause(error: BaseException) -> tuple[str, str]:
    while error.__cause__ is not None and str(error.__cause__).strip():
        error = error.__cause__
    return type(error).__name__, " ".join(str(error).split("Traceback (most recent")[0].split())


def nearest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the closest known name, or lists them all."""
    names = list(known)
    if close := difflib.get_close_matches(name.lower(), names, n=1):
        return f'Did you mean "{close[0]}"?'
    return f"The choices are {listed(names)}."


def listed(names: Iterable[object], most: int = 12) -> str:
    """Return quoted names joined by commas, cut short where there are many."""
    quoted = [f'"{name}"' for name in names]
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return (", ".join(quoted[:most]) or "none") + rest
