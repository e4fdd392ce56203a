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
from collections.abc import Callable, Sequence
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
            # -P keeps the project's own modules from hiding a library's. The session keeps Ctrl-C
            # for the coordinator.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as f; f.serve()", *imports],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

    @property
    def is_alive(self) -> bool:
        """False once it has been killed, as when memory runs out."""
        return self._process.poll() is None

    def run(self, order: Order, say: Callable[[str], None], wanted: Callable[[], bool]) -> None:
        """Do a job, and pass on each line that it prints. It is killed once it is not `wanted`."""
        ours, theirs = socket.socketpair()
        with ours, suppress(ConnectionError):
            with theirs:
                socket.send_fds(self._socket, [b"."], [theirs.fileno()])
            ours.sendall(pickle.dumps(order))
            ours.settimeout(POLL_S)
            unread = b""
            while wanted():
                try:
                    received = ours.recv(2**16)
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


def serve() -> None:
    """The server's whole life. It ends, with its jobs, when the socket to its owner closes."""
    control = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    _end_when_closed(control)
    for name in sys.argv[1:]:
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            importlib.import_module(name)  # The job that needs it says what is wrong.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    server = os.getpid()
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        if os.fork() == 0:
            try:
                control.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                _attend(socket.socket(fileno=descriptors[0]), server)
            finally:
                os._exit(0)
        os.close(descriptors[0])


def _end_when_closed(connection: socket.socket) -> None:
    """Start a watcher that kills this process group once the connection or this process ends.

    Being a process and no thread, it leaves forking safe.
    """
    parent = os.getpid()
    if os.fork() == 0:
        try:
            watch = select.poll()
            watch.register(connection, select.POLLRDHUP)
            while not watch.poll(1000 * POLL_S) and os.getppid() == parent:
                continue
        finally:
            os.killpg(0, signal.SIGKILL)


def _attend(connection: socket.socket, server: int) -> None:
    from trtforge.isolation import die_with_parent, isolated

    os.setpgid(0, 0)
    die_with_parent(server)
    _end_when_closed(connection)
    order: Order = pickle.load(connection.makefile("rb"))
    for descriptor in (1, 2):
        os.dup2(connection.fileno(), descriptor)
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
