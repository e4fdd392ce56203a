"""A fork server's own side: it does the imports, and then forks once for each order."""

import importlib
import os
import pickle
import select
import signal
import socket
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress

from trtforge.core.errors import TrtforgeError, for_users
from trtforge.core.orphans import die_with_parent
from trtforge.project.run.forks import END, POLL_S, Order


def serve() -> None:
    """Run the server. It ends, with its jobs, when the socket to its owner closes."""
    control = given_socket()
    end_when(_has_closed(control))

    def connections() -> Iterator[socket.socket]:
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            yield socket.socket(fileno=descriptors[0])

    fork_for_each(connections(), control, sys.argv[1:])


def given_socket() -> socket.socket:
    """Return, in a server, the socket that `start_server` was given."""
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
    from trtforge.project.declared import PIPELINE
    from trtforge.project.keys import LIBRARY, code_files
    from trtforge.runtime.tensorrt import library

    files = {file for stage in PIPELINE.values() for file in code_files(stage)}
    names = {".".join(file.relative_to(LIBRARY.parent).with_suffix("").parts) for file in files}
    own = [
        n for n in sorted(names) if not n.startswith("trtforge.ingest.sources.") and "__" not in n
    ]
    only_rtx = library.installed("tensorrt-rtx") and not library.installed("tensorrt")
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
    from trtforge.core.isolation import isolated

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
    from trtforge.core.logs import show_progress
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
