"""Run a function in a process of its own, so that a crash in native code becomes an error."""

import ctypes
import multiprocessing
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from trtforge.errors import FREE_UP, TrtforgeError, is_exhaustion

T = TypeVar("T")
CRASHES = {signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}
PR_SET_PDEATHSIG = 1


class CrashError(TrtforgeError):
    """Native code ended the process, or hung."""


def isolated(what: str, function: Callable[..., T], *args: Any) -> T:
    """Call `function(*args)` in a new process. What native code prints there is dropped."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.NamedTemporaryFile() as log:
        process = context.Process(target=_child, args=(sender, log.name, function, args))
        process.start()
        sender.close()
        try:
            raised, value = receiver.recv()
        except EOFError:
            process.join()
            raise _death(what, process.exitcode or 0, Path(log.name)) from None
        finally:
            process.kill()
            process.join()
    if raised:
        raise value
    return value


def die_with_parent() -> None:
    """Have Linux kill this process when its parent goes, so that no orphan keeps writing."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def _child(sender: Connection, log: str, function: Callable[..., Any], args: Any) -> None:
    die_with_parent()
    os.environ.pop("NVIDIA_TF32_OVERRIDE", None)  # Each engine says what it needs.
    sys.stdout = os.fdopen(os.dup(1), "w")
    for descriptor in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
    try:
        outcome = (False, function(*args))
    except Exception as error:
        outcome = (True, error)
    sys.stdout.flush()
    sender.send(outcome)


def _death(what: str, code: int, log: Path) -> TrtforgeError:
    last_words = " ".join(log.read_text(errors="replace").split())[-300:]
    if is_exhaustion(last_words):
        return TrtforgeError(f"{what} stopped: {last_words}", FREE_UP)
    if -code == signal.SIGALRM:
        return CrashError(f"{what} did not finish in time.")
    if code >= 0 or -code in CRASHES:
        how = signal.Signals(-code).name if code < 0 else f"exit status {code}"
        return CrashError(f"{what} crashed ({how}).", last_words)
    return TrtforgeError(
        f"{what} was killed ({signal.Signals(-code).name}), as happens when memory runs out.",
        "Free some memory and run again.",
    )
