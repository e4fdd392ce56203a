"""What only a model that generates can do: draw its tokens, and give its text as it comes."""

import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any

from trtforge.core.batching import join
from trtforge.core.errors import TrtforgeError
from trtforge.core.logs import log
from trtforge.runtime.generation.generator import Generator
from trtforge.runtime.generation.sampling import Sampling
from trtforge.serve.model import Model
from trtforge.tasks.item import Window

UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # A token may end in the middle of a character.


def sample(model: Model, temperature: float | None, top_p: float | None, seed: int | None) -> None:
    """A temperature of 0 chooses the likeliest token."""
    generator = _generator(model, "temperature and top_p are")
    sampling = Sampling(temperature or 1, 1 if top_p is None else top_p, seed)
    generator.sampling = None if temperature == 0 else sampling


def text_pieces(model: Model, item: Any) -> Iterator[str]:
    """They join to the item's answer. A bad item is refused at once."""
    generator = _generator(model, "stream_text is")
    windows = model.encode(item, lambda said: log.warning(said.replace("{}", "this item")))
    return _ahead(lambda: _pieces(model, generator, windows))


def _generator(model: Model, subject: str) -> Generator:
    if not isinstance(model.lanes.model, Generator):
        task = model.task.how.task or "other"
        raise TrtforgeError(f"{subject} for a model that generates, and this one's task is {task}.")
    return model.lanes.model


def _pieces(model: Model, generator: Generator, windows: Sequence[Window]) -> Iterator[str]:
    """What each token adds to the text, which may be nothing yet."""
    task: Any = model.task
    # How a window's text joins on depends only on the character before it.
    before = ""
    for window in windows:
        feed, tokens = join(model.ports, [window.arrays], model.size_for(1)), []
        steps: Any = generator.tokens(feed)
        sent = text = before
        with model.lanes.turn(), closing(steps):
            for chosen in steps:
                tokens.append(int(chosen[0]))
                text = task.join([before, task.text_of(tokens)])
                is_settled = text.startswith(sent) and not text.endswith(UNFINISHED)
                yield text[len(sent) :] if is_settled else ""
                sent = text if is_settled else sent
                if tokens[-1] in generator.loop.end_tokens:  # Rows of padding may go on.
                    break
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
