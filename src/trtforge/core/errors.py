"""The errors that reach users. Each names the thing, the cause and the way out."""

import difflib
import errno
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

FREE_UP = "Memory or disk space ran out. Free some and run again."
FAILED_NODE = re.compile(r"while running (\w+) node\. Name:'(.*?)' Status Message: (.*)")
EXHAUSTION = re.compile(
    "out.?of.?memory|bad_alloc|(failed to|cannot) allocate|no space left|disk quota|file too large",
    re.IGNORECASE,
)


class TrtforgeError(Exception):
    """A fault that the user can act on. It is printed with no traceback."""

    def __init__(self, *lines: str) -> None:
        super().__init__("\n".join(line for line in lines if line))


class UnsupportedError(TrtforgeError):
    """This model or runtime cannot do it, and a second try would not help: a cell's result."""


class NoRuntimeError(TrtforgeError):
    """TensorRT does not start on this machine, whatever the model."""


class ExhaustedError(TrtforgeError):
    """Memory or disk ran out, which says nothing about the model: never a cell's result."""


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
        if is_exhaustion(str(error)):
            raise ExhaustedError(what, brief(error), FREE_UP) from error
        # A file that cannot be read says nothing about what the model or runtime can do.
        raise (TrtforgeError if isinstance(error, OSError) else kind)(
            what, brief(error), way_out
        ) from error


def for_users(error: Exception) -> TrtforgeError:
    """Any exception as the message that a command ends with."""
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
    """Whether a library's message says that memory or disk ran out."""
    return EXHAUSTION.search(message) is not None


def brief(error: BaseException) -> str:
    """The root cause of an exception, on one line."""
    while error.__cause__ is not None and str(error.__cause__).strip():
        error = error.__cause__
    text = " ".join(str(error).split("Traceback (most recent")[0].split())
    if node := FAILED_NODE.search(text):
        return f'Node "{node[2]}" ({node[1]}): {node[3][:400]}'
    return f"{type(error).__name__}: {text[:500]}"


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest known name, or lists them all."""
    names = list(known)
    if close := difflib.get_close_matches(name.lower(), names, n=1):
        return f'Did you mean "{close[0]}"?'
    return f"The choices are {listed(names)}."


def listed(names: Iterable[object], most: int = 12) -> str:
    """Quoted names joined by commas, cut short where there are many."""
    quoted = [f'"{name}"' for name in names]
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return (", ".join(quoted[:most]) or "none") + rest


class GraphError(TrtforgeError):
    """ONNX Runtime refuses the graph."""


class RunError(GraphError):
    """The graph loaded, but does not run on these inputs."""
