"""Warm workers: a process that has done the imports, and forks once for each job.

So a job pays for no import, yet has a process of its own, which starts clean, gets its own GPU,
frees its memory and may crash.
"""

import importlib
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trtforge.errors import ExhaustedError, TrtforgeError, for_users

POLL_S = 0.2
END = b"\0trtforge\0"


@dataclass
class Order:
    """One job, as a machine is given it."""

    script: Path
    cell: tuple[str, str, int]
    imports: tuple[str, ...]
    environment: dict[str, str]
    yields: bool
    """Whether it steps aside for a timing that wants the CPU."""
    folder: Path = Path()


class ForkServer:
    def __init__(self, imports: Sequence[str]) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = start_server(__name__, theirs, *imports)

    @property
    def is_alive(self) -> bool:
        """False once it has been killed, as when memory runs out."""
        return self._process.poll() is None

    def run(self, order: Order, say: Callable[[str], None], wanted: Callable[[], bool]) -> None:
        """Do a job, and pass on each line that it prints. It is killed once it is not `wanted`."""
        ours, theirs = socket.socketpair()
        with theirs, suppress(ConnectionError):
            socket.send_fds(self._socket, [b"."], [theirs.fileno()])
        place_order(ours, order, say, wanted)

    def close(self) -> None:
        """End the server, with all its jobs and whatever they started."""
        import psutil

        with suppress(psutil.Error):
            family = psutil.Process(self._process.pid).children(recursive=True)
            for process in family:
                with suppress(psutil.Error):
                    process.kill()
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._socket.close()


def start_server(
    module: str, given: socket.socket, *words: str, holding: Sequence[int] = ()
) -> "subprocess.Popen[bytes]":
    """A process that calls the module's `serve`, with the socket as its standard input.

    It keeps the descriptors in `holding` open for as long as it lives.
    """
    # -P keeps the project's own modules from hiding a library's. The session keeps Ctrl-C away.
    return subprocess.Popen(
        [sys.executable, "-P", "-c", f"import {module} as m; m.serve()", *words],
        stdin=given.fileno(),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        pass_fds=holding,
    )


def place_order(
    connection: socket.socket,
    order: Order,
    say: Callable[[str], None] = print,
    wanted: Callable[[], bool] = lambda: True,
    streams: Sequence[int] = (),
) -> None:
    """Wait for a job. With `streams` as its standard ones, it prints there and not to `say`."""
    with connection, suppress(ConnectionError):
        socket.send_fds(connection, [b"."], streams)
        connection.sendall(pickle.dumps(order))
        connection.settimeout(POLL_S)
        unread = b""
        while wanted():
            try:
                received = connection.recv(2**16)
            except TimeoutError:
                continue
            printed, ended, outcome = (unread + received).partition(END)
            *lines, rest = printed.split(b"\n")
            for line in [*lines, *([rest] if ended and rest else [])]:
                say(line.decode(errors="replace"))
            unread = END + outcome if ended else rest
            if outcome.endswith(END):
                if error := pickle.loads(outcome.removesuffix(END)):
                    raise error
                return
            if not received:
                break
    raise ExhaustedError(
        "the stage was killed, as happens when memory runs out.", "Free some and run again."
    )


def serve() -> None:
    """The server's whole life. It ends, with its jobs, when the socket to its owner closes."""
    control = given_socket()
    end_when(_has_closed(control))

    def connections() -> Iterator[socket.socket]:
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            yield socket.socket(fileno=descriptors[0])

    fork_for_each(connections(), control, sys.argv[1:])


def given_socket() -> socket.socket:
    """In a server, the one that `start_server` was given."""
    given = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    return given


def fork_for_each(
    connections: Iterable[socket.socket], own: socket.socket, imports: Sequence[str] = ()
) -> None:
    """Do these imports and the usual ones, and then a job for each connection."""
    for name in (*imports, *_usual_imports()):
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            importlib.import_module(name)  # The job that needs it says what is wrong.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    server = os.getpid()
    for connection in connections:
        if os.fork() == 0:
            try:
                own.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                _attend(connection, server)
            finally:
                os._exit(0)
        connection.close()


def _usual_imports() -> list[str]:
    """Every module that a stage runs, but for those that import a framework."""
    from trtforge.engine import runtime
    from trtforge.project.declared import PIPELINE
    from trtforge.project.keys import LIBRARY, code_files

    files = {file for stage in PIPELINE.values() for file in code_files(stage)}
    names = {".".join(file.relative_to(LIBRARY.parent).with_suffix("").parts) for file in files}
    own = [n for n in sorted(names) if not n.startswith("trtforge.sources.") and "__" not in n]
    only_rtx = runtime.installed("tensorrt-rtx") and not runtime.installed("tensorrt")
    return ["trtforge.project.script", *own, *(["tensorrt_rtx"] if only_rtx else [])]


def end_when(is_over: Callable[[], object]) -> None:
    """Start a watcher that kills this process group once `is_over`, or once this process ends.

    `is_over` may take a moment. Being a process and no thread, the watcher leaves forking safe.
    """
    parent = os.getpid()
    if os.fork() == 0:
        try:
            while not is_over() and os.getppid() == parent:
                continue
        finally:
            os.killpg(0, signal.SIGKILL)


def _has_closed(connection: socket.socket) -> Callable[[], object]:
    watch = select.poll()
    watch.register(connection, select.POLLRDHUP)
    return lambda: watch.poll(1000 * POLL_S)


def _attend(connection: socket.socket, server: int) -> None:
    from trtforge.isolation import die_with_parent, isolated

    os.setpgid(0, 0)
    die_with_parent(server)
    end_when(_has_closed(connection))
    streams = socket.recv_fds(connection, 1, 3)[1] or [0, *[connection.fileno()] * 2]
    order: Order = pickle.load(connection.makefile("rb"))
    for descriptor, stream in enumerate(streams):
        os.dup2(stream, descriptor)
    outcome: TrtforgeError | None = None
    try:
        isolated("the stage", _do, order, quiet=False)
    except Exception as error:
        outcome = for_users(error)
    connection.sendall(END + pickle.dumps(outcome) + END)
    os.killpg(0, signal.SIGKILL)


def _do(order: Order) -> None:
    from trtforge.logs import show_progress
    from trtforge.project.cell import Cell
    from trtforge.project.script import run_script

    os.chdir(order.folder)
    os.environ.update(order.environment)
    os.nice(10 * order.yields)
    sys.stdout = os.fdopen(1, "w", buffering=1, errors="backslashreplace", closefd=False)
    show_progress()
    try:
        run_script(order.script, Cell(*order.cell))
    except Exception as error:
        if os.environ.get("TRTFORGE_TRACEBACK"):
            traceback.print_exc()
        raise for_users(error) from None
