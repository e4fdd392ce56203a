"""Reading a stream's source on a thread of its own, so that a slow source delays no answer."""

import contextvars
import queue
import threading
from collections.abc import Generator, Iterator
from contextlib import suppress

from trtforge.serve.flow import Ticket

# A caller who leaves a stream may close its source next, so a read in progress gets time to end.
LAST_READ_S = 1.0


def read_ahead(started: Iterator[Ticket], most: int) -> Generator[Ticket, None, None]:
    """The tickets in order, with at most `most` taken ahead. The source's error comes in its turn.

    Those that were taken and never given are dropped when this is closed.
    """
    taken, is_closed = queue.Queue[Ticket | BaseException | None](most), threading.Event()

    def read() -> None:
        try:
            for ticket in started:
                taken.put(ticket)
                if is_closed.is_set():
                    ticket.is_dropped = True
                    return
            taken.put(None)
        except BaseException as error:
            taken.put(error)

    reader = threading.Thread(
        target=contextvars.copy_context().run, args=(read,), name="trtforge-source", daemon=True
    )
    reader.start()
    try:
        while isinstance(found := taken.get(), Ticket):
            yield found
        if found is not None:
            raise found
    finally:
        is_closed.set()
        with suppress(queue.Empty):
            while True:
                if isinstance(left := taken.get_nowait(), Ticket):
                    left.is_dropped = True
        if reader is not threading.current_thread():  # The collector may close this anywhere.
            reader.join(LAST_READ_S)
