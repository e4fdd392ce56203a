"""`watching`: logging the file accesses of this process while the user's code runs in it."""

import ctypes
import functools
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trtforge.core.errors import ExhaustedError
from trtforge.core.tracing import accesses, tracer

LOG = "TRTFORGE_ACCESS_LOG"
PR_SET_PTRACER = 0x59616D61
# These list the folders on `sys.path` to find modules, which is no use of the folders' contents.
MODULE_FINDERS = (
    "importlib.",
    "_frozen_importlib",
    "importlib_metadata",
    "pkg_resources",
    "pkgutil",
)
START = f"import sys; sys.path.append(sys.argv[3]); import {tracer.__name__} as m; m.main()"


@dataclass
class _State:
    is_watching: bool = False
    untraced_log: int | None = None
    """Where Python's own opens are logged, while there is no tracer to see them."""
    tracers: list["subprocess.Popen[str]"] = field(default_factory=list)


_state = _State()


@contextmanager
def collecting(log: Path) -> Iterator[list[accesses.Access]]:
    """Gives a list which ends up with all that was watched, here or in a child process."""
    found: list[accesses.Access] = []
    log.write_bytes(b"")
    os.environ[LOG] = str(log)
    try:
        yield found
    finally:
        del os.environ[LOG]
        _state.is_watching = False  # A generator may have been left in the middle.
        while _state.tracers:  # Some may still follow a process that the user's code left running.
            with _state.tracers.pop() as process:
                process.kill()
        found += accesses.parse(log.read_bytes())


@contextmanager
def watching() -> Iterator[None]:
    """Log what this block does with files. It does nothing unless a stage is `collecting`."""
    if _state.is_watching or LOG not in os.environ:
        yield
        return
    _install_audit_hook()
    _state.is_watching = True
    try:
        with _traced(os.environ[LOG]):
            yield
    finally:
        _state.is_watching = False


@contextmanager
def _traced(log: str) -> Iterator[None]:
    owner, library = os.getpid(), Path(__file__).parents[3]
    process = subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", START, str(owner), log, library],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,  # Ctrl-C and Ctrl-Z are not for it.
    )
    assert process.stdin and process.stdout
    for earlier in [each for each in _state.tracers if each.poll() is not None]:
        with earlier:
            _state.tracers.remove(earlier)
    _state.tracers.append(process)
    # Where the Yama module is in use, a process must name a child that may trace it.
    ctypes.CDLL(None).prctl(PR_SET_PTRACER, ctypes.c_ulong(process.pid), 0, 0, 0)
    with suppress(BrokenPipeError):
        os.write(process.stdin.fileno(), b"\n")
    if (answer := process.stdout.readline().strip()) != tracer.DONE:
        with _untraced(log, answer or "the tracer did not start"):
            yield
        return
    try:
        yield
    finally:
        # A fork of this process has no say, and a generator may be closed after its stage's end.
        if os.getpid() == owner and process in _state.tracers:
            os.access(tracer.STOP, os.F_OK)
            if process.stdout.readline().strip() != tracer.DONE:
                raise ExhaustedError(
                    "the process that watches which files your function reads was killed, as "
                    "happens when memory runs out.",
                    "Free some and run again.",
                )


@contextmanager
def _untraced(log: str, reason: str) -> Iterator[None]:
    with Path(log).open("ab") as file:
        accesses.append(file.fileno(), accesses.Access(accesses.UNTRACED, "", False, None, reason))
        _state.untraced_log = file.fileno()
        try:
            yield
        finally:
            _state.untraced_log = None


@functools.cache
def _install_audit_hook() -> None:
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "os.listdir" and _state.is_watching:
        caller = sys._getframe().f_back
        if caller and caller.f_globals.get("__name__", "").startswith(MODULE_FINDERS):
            os.access(tracer.SKIP_LISTING, os.F_OK)
    elif event == "open" and (log := _state.untraced_log) and not isinstance(arguments[0], int):
        given, kind = Path(os.fsdecode(arguments[0])), accesses.kind_of_open(arguments[2])
        access = accesses.observe(kind, str(given.absolute()), not given.is_absolute())
        accesses.append(log, access)
