"""A fork server's own side: it imports what each order needs, and then forks for it."""

import gc
import importlib
import json
import os
import pickle
import select
import signal
import socket
import sys
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress

from trtforge.core.errors import TrtforgeError, for_users
from trtforge.core.orphans import die_with_parent
from trtforge.project.cell import Cell
from trtforge.project.declared import PIPELINE
from trtforge.project.declared.models import TENSORRT
from trtforge.project.run.forks import END, MESSAGE_BYTES, POLL_S, Order

# Every stage uses these. The last imports the tasks, which a stage finds by name.
USUAL_IMPORTS = (
    "trtforge.core.isolation",
    "trtforge.project.script",
    "trtforge.project.guard",
    "trtforge.project.params.schema",
)


def serve() -> None:
    """Run the server. It ends, with its jobs, when the socket to its owner closes."""
    control = given_socket()
    end_when(_has_closed(control))

    def connections() -> Iterator[socket.socket]:
        expected = deque[str]()
        while True:
            while expected and not select.select([control], [], [], 0)[0]:
                _import([expected.popleft()])
            message, descriptors, *_ = socket.recv_fds(control, MESSAGE_BYTES, 1)
            if not message:
                return
            expected += message.decode().split()
            yield from (socket.socket(fileno=descriptor) for descriptor in descriptors)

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
    gc.disable()  # Importing makes millions of objects, and next to no garbage.
    _import([*imports, *USUAL_IMPORTS])
    server = os.getpid()
    for connection in connections:
        with connection, suppress(OSError, EOFError, pickle.UnpicklingError):  # Its owner has gone.
            streams = socket.recv_fds(connection, 1, 3)[1]
            try:
                with connection.makefile("rb") as sent:
                    order: Order = pickle.load(sent)
                _import(_imports_of(order))
                _reap_jobs()
                if os.fork() == 0:
                    try:
                        own.close()
                        _attend(connection, order, streams, server)
                    finally:
                        os._exit(0)
            finally:
                for stream in streams:
                    os.close(stream)


def _reap_jobs() -> None:
    """Ignoring SIGCHLD would do too, but would fool a library that runs a command on import."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            continue


def _imports_of(order: Order) -> list[str]:
    """Nothing for a script of the user's own, or for a stage that will say why it has no key."""
    if stage := PIPELINE.get(order.script.stem):
        with suppress(OSError, ValueError):
            key = (order.folder / stage.key_file(Cell(*order.cell))).read_bytes()
            return stage.imports(json.loads(key))
    return []


def _import(modules: Iterable[str]) -> None:
    for name in modules:
        if name in sys.modules or (name == TENSORRT and _has_classic_tensorrt()):
            continue
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            importlib.import_module(name)  # The job that needs it says what is wrong.


def _has_classic_tensorrt() -> bool:
    """A job may then need either runtime, and one process cannot hold both."""
    from trtforge.runtime.tensorrt import library

    return library.installed("tensorrt") is not None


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


def _attend(connection: socket.socket, order: Order, streams: Sequence[int], server: int) -> None:
    from trtforge.core.isolation import isolated

    gc.enable()
    os.setpgid(0, 0)
    die_with_parent(server)
    end_when(_has_closed(connection))
    for descriptor, stream in enumerate(streams or [0, *[connection.fileno()] * 2]):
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
