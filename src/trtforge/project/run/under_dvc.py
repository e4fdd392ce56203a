"""Warm stages for `dvc repro`: the first starts a fork server, which does them all.

The server lasts until that run ends. A stage with another environment gets a server of its own.
"""

import hashlib
import os
import socket
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from trtforge.project.layout import KEYS
from trtforge.project.owner import identity
from trtforge.project.run import fork_server, forks

STAGE = "DVC_STAGE"


def run_warm(script: Path, cell: tuple[str, str, int], dvc: int) -> bool:
    """Run a stage in the fork server. Return False if the caller must run it itself."""
    if script.stem == "probe" or not (run := _run_of(dvc)):
        return False
    variables = {name: value for name, value in os.environ.items() if name != STAGE}
    setting = run, sys.executable, sorted(variables.items()), os.sched_getaffinity(0), os.nice(0)
    address = b"\0trtforge-" + hashlib.sha256(ascii(setting).encode()).hexdigest().encode()
    with socket.socket(socket.AF_UNIX) as listener, suppress(OSError):  # One is there already.
        listener.bind(address)
        listener.listen()
        # Whoever reads DVC's output to its end then knows that no process is left.
        forks.start_server(__name__, listener, str(dvc), run, holding=[os.dup(1)])
    with socket.socket(socket.AF_UNIX) as own:
        if own.connect_ex(address) or not _is_welcome(own):
            return False
        named = {STAGE: os.environ.get(STAGE, "")}
        order = forks.Order(script, cell, (), named, yields=False, folder=Path.cwd())
        forks.place_order(own, order, streams=[0, 1, 2])
    return True


def serve() -> None:
    """Run the server until the DVC run that it belongs to ends."""
    listener, dvc, run = fork_server.given_socket(), int(sys.argv[1]), sys.argv[2]

    def is_over() -> bool:
        time.sleep(forks.POLL_S / 4)
        return _run_of(dvc) != run

    def connections() -> Iterator[socket.socket]:
        while True:
            with listener.accept()[0] as connection:
                if _admit(connection, dvc):
                    yield connection

    fork_server.end_when(is_over)
    fork_server.fork_for_each(connections(), listener)


def _run_of(dvc: int) -> str:
    """Empty once it has ended. A process that drives DVC may make many runs, each with a probe."""
    with suppress(OSError):
        return (process := identity(dvc)) and f"{process} {KEYS.stat().st_mtime_ns}"
    return ""


def _is_welcome(connection: socket.socket) -> bool:
    """Whether the server is this user's, and greets us."""
    with suppress(ConnectionError):
        return _peer(connection)[1] == os.geteuid() and bool(connection.recv(1))
    return False


def _admit(connection: socket.socket, dvc: int) -> bool:
    """Greet a stage of this run, and nothing else.

    An abstract socket has no permissions, and is open even to containers that share the network.
    """
    pid, user = _peer(connection)
    with suppress(psutil.Error, OSError):
        # gVisor names no peer, and gives the caller's own number instead.
        if user == os.geteuid() and (pid == os.getpid() or _descends(pid, dvc)):
            connection.sendall(b".")
            return True
    return False


def _descends(pid: int, ancestor: int) -> bool:
    return ancestor in (parent.pid for parent in psutil.Process(pid).parents())


def _peer(connection: socket.socket) -> tuple[int, int]:
    """The process and the user at the other end."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    pid, user, _ = struct.unpack("3I", credentials)
    return pid, user
