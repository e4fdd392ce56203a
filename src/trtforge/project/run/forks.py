"""Warm workers: a process that has done the imports, and forks once for each job.

So a job pays for no import, yet has a process of its own, which starts clean, gets its own GPU,
frees its memory and may crash.
"""

import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trtforge.core.errors import ExhaustedError

POLL_S = 0.2
END = b"\0trtforge\0"
MESSAGE_BYTES = 2**16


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
    """A handle on a process that has done some imports, and forks for each job."""

    def __init__(self, imports: Sequence[str]) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = start_server("trtforge.project.run.fork_server", theirs, *imports)

    @property
    def is_alive(self) -> bool:
        """Whether the server still runs. It may be killed when memory runs out."""
        return self._process.poll() is None

    def expect(self, modules: Sequence[str]) -> None:
        """Have these modules imported in the server's spare time, for jobs that are to come."""
        with suppress(ConnectionError):
            self._socket.send(f"{' '.join(modules)}\n".encode())

    def run(self, order: Order, say: Callable[[str], None], wanted: Callable[[], bool]) -> None:
        """Do a job, and pass on each line that it prints. It is killed once it is not `wanted`."""
        ours, theirs = socket.socketpair()
        with theirs, suppress(ConnectionError):
            socket.send_fds(self._socket, [b"\n"], [theirs.fileno()])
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
    """Start a process that calls the module's `serve`, with the socket as its standard input.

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
