"""What a library is: the way in which a model's users ran it before trtforge."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import metadata
from typing import Any, ClassVar

from trtforge.core.tensors import Array, Arrays
from trtforge.ingest.libraries.answers import Expected
from trtforge.ingest.sources.exported import ExportInfo
from trtforge.ingest.sources.settings import ExportSettings


@dataclass
class Request:
    """The model to open, and where to run it."""

    source: ExportSettings
    info: ExportInfo
    classes: Sequence[str] = ()
    """The user's own names for its classes."""
    device: str = "cpu"
    """On a GPU the model runs in fp16."""
    is_resized: bool = False
    """Whether trtforge's preprocessing resizes every image to the model's input."""


class _CapturedError(Exception):
    """Ends a library's call once it has made the model's inputs."""


class Library:
    """A model in its own library. A subclass sets `network`, and gives `run` and `answer`."""

    package: ClassVar[str]
    """The library's name, as pip knows it."""
    postprocess: Mapping[str, Any] = {}
    """The options of the task under which trtforge's answers are compared."""
    remark: str | None = None
    """What the report must say of the way in which the library was called."""
    most_answers: int = 36
    """How many items run through the model. The inputs of all the others are compared too."""
    network: Any
    """The PyTorch module that the library calls with the inputs that it has made."""
    longest: int | None = None
    """The number of tokens to cut a text to, in place of the library's own limit."""

    def __init__(self, request: Request) -> None:
        self.request = request

    @property
    def name(self) -> str:
        """The library's name and version."""
        return f"{self.package} {metadata.version(self.package)}"

    def affordable_answers(self) -> int:
        """Return how many items are to run through the model."""
        return self.most_answers

    def adapt(self, item: Any) -> Any:
        """Return the item that both sides are given in place of this one."""
        return item

    def run(self, items: Sequence[Any]) -> object:
        """Answer a batch of raw items as the library's users do. This is what is timed."""
        raise NotImplementedError

    def answer(self, item: Any) -> Expected:
        """Return the library's answer to one raw item."""
        raise NotImplementedError

    def inputs(self, item: Any) -> Arrays:
        """Return the tensors that the library makes of an item. A positional one is `input`."""
        args, kwargs = self._first_call(lambda: self.answer(item))
        given = dict(zip(["input"], args, strict=False)) | kwargs
        return {name: each.numpy() for name, each in given.items() if hasattr(each, "numpy")}

    def answer_from(self, item: Any, pixels: Array) -> Expected:
        """Return the library's answer to an image if its model is given these pixels."""
        forward, tensor = self.network.forward, next(self.network.parameters()).new_tensor(pixels)

        def replaced(*args: Any, **kwargs: Any) -> Any:
            kwargs.pop("pixel_mask", None)
            return forward(tensor) if args else forward(**kwargs | {"pixel_values": tensor})

        with self._in_place_of_forward(replaced):
            return self.answer(item)

    def model_alone(self, items: Sequence[Any]) -> Callable[[], object] | None:
        """Return a call of the model on a batch's inputs, which are on its device already."""
        args, kwargs = self._first_call(lambda: self.run(items))
        return lambda: self.network(*args, **kwargs)

    def placed(self, module: Any) -> Any:
        """Return a PyTorch module on the device, and in the type, that was asked for."""
        return module if self.request.device == "cpu" else module.half().to(self.request.device)

    def _first_call(self, work: Callable[[], object]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        calls = []

        def capture(*args: Any, **kwargs: Any) -> None:
            calls.append((args, kwargs))
            raise _CapturedError

        with self._in_place_of_forward(capture), suppress(_CapturedError):
            work()
        return calls[0]

    @contextmanager
    def _in_place_of_forward(self, function: Callable[..., Any]) -> Iterator[None]:
        """A hook would not do, since some libraries call `forward` directly."""
        self.network.forward = functools.wraps(self.network.forward)(function)
        try:
            yield
        finally:
            del self.network.forward
