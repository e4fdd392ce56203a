"""Reading a stream's source on a thread of its own, so that a slow source delays no answer."""

import contextvars
import threading
from collections.abc import Generator, Iterator
from itertools import count
from queue import SimpleQueue

from trtforge.serve.flow import Flow, Ticket, closed_error

# A caller who leaves a stream may close its source next, so a read in progress gets time to end.
LAST_READ_S = 1.0
# Room is made for a quarter of the tickets at a time. Waking the reader for each one would cost
# several switches between threads, and leave the encoder with shares of a single item.
TURNS = 4


def read_ahead(started: Iterator[Ticket], flow: Flow) -> Generator[Ticket, None, None]:
    """The tickets in order, with at most `flow.ahead` taken early. An error comes in its turn.

    That is the source's, or the one for a flow that stops while the source has yet to end. Tickets
    that were taken and never given are dropped when this is closed.
    """
    taken, room = SimpleQueue[Ticket | BaseException | None](), threading.Semaphore(TURNS - 1)
    is_closed, turn = threading.Event(), max(1, flow.ahead // TURNS)

    def read() -> None:
        try:
            for number, ticket in enumerate(started, 1):
                taken.put(ticket)
                if number % turn == 0:
                    room.acquire()
                if is_closed.is_set():
                    ticket.is_dropped = True
                    return
            taken.put(None)
        except BaseException as error:
            taken.put(error)

    def wake() -> None:
        taken.put(closed_error())

    reader = threading.Thread(
        target=contextvars.copy_context().run, args=(read,), name="trtforge-source", daemon=True
    )
    reader.start()
    flow.on_stop.add(wake)
    try:
        for number in count(1):
            if not isinstance(found := taken.get(), Ticket):
                break
            if number % turn == 0:
                room.release()
            yield found
        if isinstance(found, BaseException):
            raise found
    finally:
        flow.on_stop.discard(wake)
        is_closed.set()
        room.release()
        while not taken.empty():
            if isinstance(left := taken.get(), Ticket):
                left.is_dropped = True
        if reader is not threading.current_thread():  # The collector may close this anywhere.
            reader.join(LAST_READ_S)
