"""The threads that take items through a model's three steps, all steps at once."""

import atexit
import os
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from trtforge.core.errors import TrtforgeError, brief
from trtforge.core.logs import log
from trtforge.runtime.contexts import cores
from trtforge.serve.batcher import Batcher
from trtforge.serve.model import Answered, Model
from trtforge.serve.shares import Shares
from trtforge.tasks.item import Window

WAIT_MS = 2.0
MOST_WORKERS = 32
NAME_CHARACTERS = 60


def closed_error() -> TrtforgeError:
    """What a caller gets from a predictor that takes no more items."""
    return TrtforgeError("the predictor is closed.", "Load it again.")


class Ticket:
    """One item on its way."""

    def __init__(
        self, item: Any, number: int, is_patient: bool, min_score: float | None = None
    ) -> None:
        self.item, self.number, self.is_patient = item, number, is_patient
        self.min_score = min_score
        self.abouts: list[Any] = []
        self.outputs: dict[int, Any] = {}
        self.on_cpu = self.is_dropped = False
        self._result: Any = None
        self._pending = threading.Lock()
        self._pending.acquire()

    def __str__(self) -> str:
        if isinstance(self.item, os.PathLike):
            return f"item {self.number} ({os.fsdecode(self.item)})"
        if isinstance(self.item, str):
            start = self.item[:NAME_CHARACTERS]
            return f"item {self.number} ({start + '...' * (start != self.item)!r})"
        return f"item {self.number}"

    @property
    def is_done(self) -> bool:
        """Whether `result` would return at once."""
        return not self._pending.locked()

    def result(self) -> Any:
        """The answer, or the error in its place."""
        with self._pending:
            found = self._result
        return found.plain() if isinstance(found, Answered) else found

    def settle(self, result: Any) -> None:
        """Wake the caller."""
        self._result, self.item, self.outputs = result, None, {}
        self._pending.release()

    def fail(self, cause: Exception) -> None:
        """With an error that names the item."""
        error = TrtforgeError(
            f"{self}: {cause if isinstance(cause, TrtforgeError) else brief(cause)}"
        )
        link: BaseException | None = cause
        error.__cause__ = cause
        while link is not None:  # A traceback would keep alive the arrays of every item near it.
            link.__traceback__ = None
            link = link.__cause__ or link.__context__
        self.settle(error)


Row = tuple[Ticket, int, Window]


class Flow:
    """Takes items through encoding, the engine and decoding, on threads of its own."""

    def __init__(self, model: Model, wait_ms: float = WAIT_MS, warns: bool = True) -> None:
        """With `warns`, the log is told of items that were cut or changed."""
        self.model, self._warns, self._process = model, warns, os.getpid()
        self.workers = min(cores(), MOST_WORKERS)
        self.ahead = max(64, 2 * (model.width + 1) * model.batch, 4 * self.workers)
        """How many items a caller starts, so that every context and every core has work."""
        self._batcher = Batcher(model.batch, wait_ms / 1000, self.ahead // 2)
        self.on_stop = set[Callable[[], None]]()
        """Each is called at `stop`, to wake a caller who waits for something else than a ticket."""
        self._noted, self._lock = Counter[str](), threading.Lock()
        self._pool = ThreadPoolExecutor(2 * self.workers, "trtforge-items")
        self.encoding = Shares(self._pool, self.workers, self._encode)
        self._answering = Shares(self._pool, self.workers, self._answer)
        self._threads = [
            threading.Thread(target=self._serve, name="trtforge-batches", daemon=True)
            for _ in range(model.width)
        ]
        for thread in self._threads:
            thread.start()
        _OPEN.add(self)

    def submit(self, tickets: Sequence[Ticket], here: bool = False) -> None:
        """Start some items. With `here`, this thread may encode them."""
        self.check_process()
        if not self._batcher.expect(len(tickets)):
            raise closed_error()
        self.encoding.add(tickets, here)

    def check_process(self) -> None:
        """A fork has none of these threads, so it would wait for ever."""
        if os.getpid() != self._process:
            raise TrtforgeError(
                "the predictor was loaded in another process.", "Load it after the fork."
            )

    def stop(self) -> None:
        """Let the threads end, once the items that were started have their answers."""
        self._batcher.close()
        for wake in self.on_stop.copy():
            wake()

    def close(self) -> None:
        """The same, and wait for it."""
        if os.getpid() == self._process:
            self.stop()
            for thread in self._threads:
                thread.join()
            self._pool.shutdown()

    def _encode(self, tickets: Sequence[Ticket]) -> None:
        rows, left = list[tuple[Hashable, Row, bool]](), deque(tickets)
        try:
            with suppress(Exception):  # Each item's own turn says what is wrong with it.
                self.model.task.look_ahead([ticket.item for ticket in tickets])
            while left:
                rows += self._windows(left[0])
                left.popleft()
        finally:
            self._batcher.put(rows, len(tickets) - len(left))
            if left:  # A caller's own thread was interrupted, and these may be other callers'.
                self.encoding.add(left, here=False)

    def _windows(self, ticket: Ticket) -> list[tuple[Hashable, Row, bool]]:
        if ticket.is_dropped or ticket.is_done:
            return []
        try:
            windows = self.model.encode(
                ticket.item, lambda said: self._note(said, ticket), ticket.on_cpu
            )
            if not windows:
                raise TrtforgeError("it holds nothing that the model could run on.")
            ticket.abouts = [window.about for window in windows]
            return [
                (self.model.kind(each), (ticket, n, each), ticket.is_patient)
                for n, each in enumerate(windows)
            ]
        except Exception as error:
            ticket.fail(error)
            return []

    def _note(self, said: str, ticket: Ticket) -> None:
        """Warn of the first item, the tenth, the hundredth and so on."""
        with self._lock:
            self._noted[said] += 1
            count = self._noted[said]
        if self._warns and str(count).rstrip("0") == "1":
            which = str(ticket) if count == 1 else f"{count:,} items so far"
            log.warning(said.replace("{}", which))

    def _serve(self) -> None:
        while (rows := self._batcher.take()) is not None:
            try:
                whole = self._run(rows)
            finally:
                self._batcher.finish()
            if whole := self._settle_answered(whole):
                self._answering.add(whole, here=True)
            del rows, whole  # An idle thread holds no batch.
        self._pool.shutdown(wait=False)

    def _run(self, rows: Sequence[Row]) -> list[Ticket]:
        """The items that now have the outputs of all their windows."""
        found: Sequence[Any]
        windows = [window for _, _, window in rows]
        try:
            if all(len(ticket.abouts) == 1 for ticket, _, _ in rows):
                found = self.model.run_items(windows, [ticket.min_score for ticket, _, _ in rows])
            else:
                found = self.model.run(windows)
        except Exception as error:
            if len(rows) > 1:  # One item may be at fault, so each is tried alone.
                return [ticket for row in rows for ticket in self._run([row])]
            found = [error]
        whole, undecoded = [], []
        with self._lock:
            for (ticket, number, _), outputs in zip(rows, found, strict=True):
                if outputs is None:
                    undecoded.append(ticket)
                    continue
                ticket.outputs[number] = outputs
                if len(ticket.outputs) == len(ticket.abouts):
                    whole.append(ticket)
        for ticket in undecoded:
            ticket.on_cpu = True
            try:
                self.submit([ticket])
            except TrtforgeError as error:
                ticket.fail(error)
        return whole

    def _settle_answered(self, tickets: Sequence[Ticket]) -> list[Ticket]:
        """Hand over the answers that the GPU made, and return the other items."""
        others = []
        for ticket in tickets:
            if isinstance(found := ticket.outputs[0], Answered):
                ticket.settle(found)
            else:
                others.append(ticket)
        return others

    def _answer(self, tickets: Sequence[Ticket]) -> None:
        """Callers share batches, and each may ask for its own `min_score`."""
        for min_score in {ticket.min_score for ticket in tickets}:
            self._answer_alike([ticket for ticket in tickets if ticket.min_score == min_score])

    def _answer_alike(self, tickets: Sequence[Ticket]) -> None:
        found = [([t.outputs[n] for n in range(len(t.abouts))], t.abouts) for t in tickets]
        try:
            if failures := [e for outputs, _ in found for e in outputs if isinstance(e, Exception)]:
                raise failures[0]
            answers = self.model.answers(found, tickets[0].min_score)
        except Exception as error:
            if len(tickets) == 1:
                return tickets[0].fail(error)
            for ticket in tickets:
                self._answer_alike([ticket])
        else:
            for ticket, answer in zip(tickets, answers, strict=True):
                ticket.settle(answer)


_OPEN = weakref.WeakSet[Flow]()


@atexit.register
def _close_all() -> None:
    """A thread that is still in native code as Python ends would crash it."""
    for flow in list(_OPEN):
        flow.close()
