"""`trtforge.Predictor`: a bundle that takes raw items, and gives its task's answers."""

import copy
import functools
import math
import numbers
import os
import time
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress
from typing import Any, Literal, Self

from trtforge.core.errors import TrtforgeError
from trtforge.core.logs import log
from trtforge.runtime.engine import Device, find_model
from trtforge.runtime.gpu.pixels import borrow_image, is_on_gpu
from trtforge.serve.bundle import open_bundle
from trtforge.serve.flow import WAIT_MS, Flow, Ticket, closed_error
from trtforge.serve.generating import text_pieces
from trtforge.serve.shares import SHARE_S
from trtforge.serve.streaming import read_ahead
from trtforge.tasks.task import Task

Errors = Literal["raise", "return"]
UNCHANGING = (str, bytes, os.PathLike)


class Predictor:
    """A loaded bundle. Calls from several threads run together, and share batches."""

    def __init__(self, flow: Flow) -> None:
        self._flow: Flow | None = flow
        weakref.finalize(self, _stop, weakref.ref(flow)).atexit = False

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        device: Device = 0,
        max_wait_ms: float = WAIT_MS,
        gpu_decoding: bool = True,
        temperature: float | None = None,
        top_p: float | None = None,
        seed: int | None = 0,
    ) -> Self:
        """Load a bundle.

        Args:
            path: The bundle's folder.
            device: The number of a GPU, or "cpu" for the bundle's fp32 graph in ONNX Runtime.
            max_wait_ms: How long an item may wait for those of other calls to fill its batch.
            gpu_decoding: Whether the GPU may decode JPEG files, if that passed validation.
            temperature: For a model that generates: draw tokens at this temperature.
            top_p: For such a model: draw from the likeliest tokens that have this probability.
            seed: For a model that draws random numbers. With None, each load draws others.

        Raises:
            TrtforgeError: If the bundle is damaged, or cannot run rightly on this machine.
        """
        if not (isinstance(max_wait_ms, int | float) and 0 <= max_wait_ms < math.inf):
            raise TrtforgeError(f"max_wait_ms is {max_wait_ms!r}.", "Give 0 or more milliseconds.")
        model = open_bundle(*find_model(path), device, gpu_decoding, seed)
        if temperature is not None or top_p is not None:
            model.contexts.program.driver.sample(temperature, top_p, seed)
        return cls(Flow(model, max_wait_ms))

    def __call__(
        self, items: Iterable[Any], *, errors: Errors = "raise", min_score: float | None = None
    ) -> list[Any]:
        """Answer some items.

        Args:
            items: Paths, files' bytes, images, texts, audio or arrays, as the model takes them.
                An image may be a DLPack tensor on the GPU.
            errors: With "return", a bad item's `TrtforgeError` takes the place of its answer.
            min_score: Give only the boxes, classes or entities that score at least this, from 0
                to 1. With None, the bundle's own default holds.

        Returns:
            The task's answer to each item, in order.
        """
        _check(items, errors)
        check_min_score(min_score, self._open().model.task)
        if isinstance(items, list | tuple) and len(items) == 1:
            flow = self._open()
            ticket = _ticket(flow, items[0], 0, min_score, is_patient=False, is_snapshot=False)
            flow.submit([ticket], here=True)
            return [_answer(ticket, errors)]
        return list(self._answers(items, errors, min_score))

    def stream(
        self, items: Iterable[Any], *, errors: Errors = "raise", min_score: float | None = None
    ) -> Iterator[Any]:
        """Answer items as they come, each as soon as it is ready, in bounded memory.

        Args:
            items: An iterable of any length, which another thread reads a little ahead of the
                answers.
            errors: As for a call.
            min_score: As for a call.

        Yields:
            The answer to each item, in order.
        """
        _check(items, errors)
        check_min_score(min_score, self._open().model.task)
        is_whole = isinstance(items, list | tuple)
        return (self._answers if is_whole else self._streamed)(items, errors, min_score)

    def stream_text(self, item: Any) -> Iterator[str]:
        """Generate one item's text, and give it as its tokens come.

        Args:
            item: A prompt, audio or an image.

        Yields:
            Pieces of text, which join to the item's answer.
        """
        flow = self._open()
        flow.check_process()
        return text_pieces(flow.model, item)

    def close(self) -> None:
        """Finish the items that were started, then free the threads and the GPU's memory."""
        flow, self._flow = self._flow, None
        if flow:
            flow.close()
            with flow.model.contexts.on_device():
                del flow.model

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> Flow:
        if (flow := self._flow) is None:
            raise closed_error()
        return flow

    def _streamed(
        self, items: Iterable[Any], errors: Errors, min_score: float | None
    ) -> Iterator[Any]:
        flow = self._open()

        def start() -> Iterator[Ticket]:
            for number, item in enumerate(items):
                ticket = _ticket(flow, item, number, min_score, is_patient=True, is_snapshot=True)
                flow.submit([ticket])
                yield ticket

        with closing(read_ahead(start(), flow)) as tickets:
            for ticket in tickets:
                yield _answer(ticket, errors)

    def _answers(
        self, items: Iterable[Any], errors: Errors, min_score: float | None
    ) -> Iterator[Any]:
        flow, flying = self._open(), deque[Ticket]()
        shares, failure = self._shares(items, flow, min_score), None
        try:
            while True:
                try:
                    share = next(shares)
                except StopIteration:
                    break
                except Exception as error:  # The items before it keep their answers.
                    failure = error
                    break
                flow.submit(share)
                flying += share
                while flying and (flying[0].is_done or len(flying) >= flow.ahead):
                    yield _answer(flying.popleft(), errors)
            while flying:
                yield _answer(flying.popleft(), errors)
            if failure:
                raise failure
        finally:
            for ticket in flying:
                ticket.is_dropped = True

    def _shares(
        self, items: Iterable[Any], flow: Flow, min_score: float | None
    ) -> Iterator[list[Ticket]]:
        """A slow source has each item started as it comes."""
        is_whole = isinstance(items, list | tuple)
        is_patient = not isinstance(items, list | tuple) or len(items) > flow.model.batch
        share, size, since = list[Ticket](), flow.encoding.size, time.perf_counter()
        try:
            for number, item in enumerate(items):
                share.append(_ticket(flow, item, number, min_score, is_patient, not is_whole))
                if len(share) >= size or time.perf_counter() - since > SHARE_S:
                    yield share
                    share, size, since = [], flow.encoding.size, time.perf_counter()
        except Exception:
            yield from [share] if share else []
            raise
        yield from [share] if share else []


def check_min_score(min_score: Any, task: Task) -> None:
    """Refuse a `min_score` that is no probability, or that this task's answers have no use for."""
    if min_score is None:
        return
    is_number = isinstance(min_score, numbers.Real) and not isinstance(min_score, bool)
    if not (is_number and 0 <= min_score <= 1):
        raise TrtforgeError(f"min_score is {min_score!r}.", "Give a number from 0 to 1.")
    if not task.has_scored_entries:
        raise TrtforgeError(
            "min_score drops the boxes, classes or entities that score less, and the answers of "
            f"the task {task.preprocessing.task or 'other'} list none.",
            "Leave it out.",
        )
    if min_score < task.least_score:
        _warn_of_floor(min_score, task.least_score)


@functools.lru_cache(maxsize=16)
def _warn_of_floor(asked: float, least: float) -> None:
    log.warning(
        f"min_score is {asked:g}, and this model was exported to give nothing under {least:g}. "
        "Export it with a lower `conf`, or with no NMS."
    )


def _stop(reference: "weakref.ref[Flow]") -> None:
    if flow := reference():
        flow.stop()


def _check(items: Any, errors: str) -> None:
    if errors not in ("raise", "return"):
        raise TrtforgeError(f"errors is {errors!r}.", 'Give "raise" or "return".')
    is_one = isinstance(items, (*UNCHANGING, bytearray, memoryview, Mapping))
    # The rows of one image's array would each pass for a grey image.
    if is_one or hasattr(items, "shape") or not isinstance(items, Iterable):
        raise TrtforgeError(
            f"a predictor takes a list of items, and was given {type(items).__name__}.",
            "For one item, write predictor([item]). For an array of many, predictor(list(array)).",
        )


def _ticket(
    flow: Flow, item: Any, number: int, min_score: float | None, is_patient: bool, is_snapshot: bool
) -> Ticket:
    """An item, taken over on the thread that was given it. With `is_snapshot`, it is a copy."""
    ticket = Ticket(item, number, is_patient, min_score)
    if isinstance(item, UNCHANGING):
        return ticket
    try:
        if flow.model.task.preprocessing.kind == "image" and is_on_gpu(item):
            ticket.item = borrow_image(item, copy=is_snapshot)
        elif is_snapshot:
            ticket.item = _snapshot(item)
    except Exception as error:
        ticket.fail(error)
    return ticket


def _snapshot(item: Any) -> Any:
    """A source such as a camera may fill the same array again while this one waits."""
    with suppress(Exception):  # Encoding says what is wrong with it.
        if hasattr(item, "tile"):  # A Pillow image, which copying would decode with no check.
            from trtforge.tasks.modalities.image_files import load_pixels

            load_pixels(item, "in a stream")
        return bytes(item) if isinstance(item, memoryview) else copy.deepcopy(item)
    return item


def _answer(ticket: Ticket, errors: Errors) -> Any:
    result = ticket.result()
    if errors == "raise" and isinstance(result, TrtforgeError):
        raise result
    return result
