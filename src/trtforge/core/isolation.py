"""Run a function in a process of its own, so that a crash in native code becomes an error."""

import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import pebble

from trtforge.core.errors import FREE_UP, ExhaustedError, TrtforgeError, is_exhaustion
from trtforge.core.orphans import die_with_parent

T = TypeVar("T")
CRASHES = {signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}
THREAD = "isolated"


# A fork has none of its parent's threads. Collecting a dead ONNX Runtime session there would wait
# for that session's threads for ever. Other libraries' hooks may run in the fork before ours, so
# the collector is stopped beforehand.
_was_collecting: list[bool] = []


def _before_fork() -> None:
    _was_collecting.append(gc.isenabled())
    gc.disable()


def _after_fork() -> None:
    if _was_collecting and _was_collecting.pop():
        gc.enable()


def _in_fork() -> None:
    gc.freeze()
    while _was_collecting:
        _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_fork)


class CrashError(TrtforgeError):
    """Native code ended the process, or hung."""


class HangError(CrashError):
    """The time limit ended the process."""


class Isolated(Future[T]):
    """A call in a new process. With `quiet`, what native code prints there is dropped."""

    def __init__(
        self,
        what: str,
        function: Callable[..., T],
        *args: Any,
        seconds: float | None = None,
        quiet: bool = True,
    ) -> None:
        super().__init__()
        self._what, self._seconds = what, seconds
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115 - closed when the process ends
        # pebble's type hints call it `mp_context`, which pebble itself ignores.
        options: dict[str, Any] = {"context": _process_context(), "timeout": seconds}
        start = pebble.concurrent.process(name=THREAD, daemon=False, **options)(_child)
        self._call = start(os.getpid(), self._log.name if quiet else None, function, args)
        self._call.add_done_callback(self._settle)

    def stop(self) -> None:
        """End the process, if it is still there."""
        self._call.cancel()

    def _settle(self, call: Future[Any]) -> None:
        try:
            raised, value = call.result()
        except TimeoutError:
            raised, value = True, HangError(f"{self._what} did not finish in {self._seconds:g} s.")
        except pebble.ProcessExpired as death:
            raised, value = True, _death(self._what, death.exitcode or 0, Path(self._log.name))
        except BaseException as error:
            raised, value = True, error
        self._log.close()
        (self.set_exception if raised else self.set_result)(value)


def isolated(
    what: str,
    function: Callable[..., T],
    *args: Any,
    seconds: float | None = None,
    quiet: bool = True,
) -> T:
    """Call `function(*args)` in a new process, and wait for it."""
    call = Isolated(what, function, *args, seconds=seconds, quiet=quiet)
    try:
        return call.result()
    finally:
        call.stop()


def _process_context() -> Any:
    """Forking keeps the imports, and is safe unless there are other threads or CUDA is in use."""
    threads = [thread for thread in threading.enumerate() if thread.name != THREAD]
    return multiprocessing.get_context("spawn" if threads[1:] or _has_opened_a_gpu() else "fork")


def _has_opened_a_gpu() -> bool:
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if str(descriptor.readlink()).startswith(("/dev/nvidia", "/dev/dxg")):
                return True
    return False


def _child(parent: int, log: str | None, function: Callable[..., Any], args: Any) -> Any:
    die_with_parent(parent)
    for number in (signal.SIGALRM, signal.SIGTERM):  # Native code would never run a handler.
        signal.signal(number, signal.SIG_DFL)
    if log:
        os.environ.pop("NVIDIA_TF32_OVERRIDE", None)  # Each engine says what it needs.
        sys.stdout = os.fdopen(os.dup(1), "w")
        for descriptor in (1, 2):
            os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
    try:
        return False, function(*args)
    except Exception as error:
        if os.environ.get("TRTFORGE_TRACEBACK"):
            raise  # pebble then brings the traceback along.
        return True, error
    finally:
        sys.stdout.flush()


def _death(what: str, code: int, log: Path) -> TrtforgeError:
    last_words = " ".join(log.read_text(errors="replace").split())[-300:]
    if is_exhaustion(last_words):
        return ExhaustedError(f"{what} stopped: {last_words}", FREE_UP)
    if -code == signal.SIGALRM:
        return HangError(f"{what} did not finish in time.")
    if code >= 0 or -code in CRASHES:
        ending = signal.Signals(-code).name if code < 0 else f"exit status {code}"
        return CrashError(f"{what} crashed ({ending}).", last_words, cause=last_words)
    return ExhaustedError(
        f"{what} was killed ({signal.Signals(-code).name}), as happens when memory runs out.",
        "Free some memory and run again.",
    )
