"""The text of a model that generates, in pieces as its tokens come."""

import queue
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import Any

from trtforge.core.batching import join
from trtforge.core.logs import log
from trtforge.core.tensors import Array
from trtforge.serve.model import Model

UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # A token may end in the middle of a character.


def text_pieces(model: Model, item: Any) -> Iterator[str]:
    """They join to the item's answer. A bad item is refused at once."""
    windows = model.encode(item, lambda said: log.warning(said.replace("{}", "this item")))
    feeds = (join(model.ports, [window.arrays], model.size_for(1)) for window in windows)
    streams = [model.contexts.program.driver.stream(feed) for feed in feeds]
    return _ahead(lambda: _pieces(model, streams))


def _pieces(model: Model, streams: Sequence[Generator[Array, None, None]]) -> Iterator[str]:
    """What each token adds to the text, which may be nothing yet."""
    task: Any = model.task
    # How a window's text joins on depends only on the character before it.
    before = ""
    for steps in streams:
        tokens = []
        sent = before
        with model.contexts.turn(), closing(steps):
            for chosen in steps:
                tokens.append(int(chosen[0]))
                text = task.join([before, task.text_of(tokens, is_finished=False)])
                is_settled = text.startswith(sent) and not text.endswith(UNFINISHED)
                yield text[len(sent) :] if is_settled else ""
                sent = text if is_settled else sent
        text = task.join([before, task.text_of(tokens)])
        yield text[len(sent) :]
        before = text[-1:]


def _ahead(make: Callable[[], Any]) -> Iterator[str]:
    """On a thread of its own, so that a reader who pauses or leaves holds up no other caller."""
    made, left = queue.SimpleQueue[str | Exception | None](), threading.Event()

    def produce() -> None:
        try:
            with closing(make()) as pieces:
                for piece in pieces:
                    made.put(piece)
                    if left.is_set():
                        break
        except Exception as error:
            made.put(error)
        made.put(None)

    threading.Thread(target=produce, name="trtforge-text").start()
    try:
        while (found := made.get()) is not None:
            if isinstance(found, Exception):
                raise found
            if found:
                yield found
    finally:
        left.set()
