"""What only a model that generates can do: draw its tokens, and give its text as it comes."""

import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any

from trtforge.batching import join
from trtforge.errors import TrtforgeError
from trtforge.generation.generator import Generator
from trtforge.generation.sampling import Sampling
from trtforge.items.item import Window
from trtforge.logs import log
from trtforge.serve.model import Model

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
    return _pieces(_ahead(lambda: _texts(model, generator, windows)))


def _generator(model: Model, subject: str) -> Generator:
    if not isinstance(model.lanes.model, Generator):
        task = model.task.how.task or "other"
        raise TrtforgeError(f"{subject} for a model that generates, and this one's task is {task}.")
    return model.lanes.model


def _texts(model: Model, generator: Generator, windows: Sequence[Window]) -> Iterator[str]:
    """The whole text so far, after each token."""
    task: Any = model.task
    earlier: list[str] = []
    for window in windows:
        feed, tokens = join(model.ports, [window.arrays], model.size_for(1)), []
        steps: Any = generator.tokens(feed)
        with model.lanes.turn(), closing(steps):
            for chosen in steps:
                tokens.append(int(chosen[0]))
                yield task.join([*earlier, task.text_of(tokens)])
                if tokens[-1] in generator.loop.end_tokens:  # Rows of padding may go on.
                    break
        earlier.append(task.text_of(tokens))


def _pieces(texts: Any) -> Iterator[str]:
    sent = text = ""
    with closing(texts):
        for text in texts:
            if len(text) > len(sent) and text.startswith(sent) and not text.endswith(UNFINISHED):
                yield text[len(sent) :]
                sent = text
    if text[len(sent) :]:
        yield text[len(sent) :]


def _ahead(make: Callable[[], Any]) -> Iterator[str]:
    """On a thread of its own, so that a reader who pauses or leaves holds up no other caller."""
    made, left = queue.SimpleQueue[str | Exception | None](), threading.Event()

    def produce() -> None:
        try:
            with closing(make()) as texts:
                for text in texts:
                    made.put(text)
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
            yield found
    finally:
        left.set()
