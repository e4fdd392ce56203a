"""A model as the build stage leaves it: engines, with graphs for the host between them."""

import functools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from trtforge.core.batching import Part
from trtforge.core.errors import RunError, explained
from trtforge.core.logs import log
from trtforge.core.tensors import Arrays
from trtforge.runtime.backends.base import Graph
from trtforge.runtime.backends.onnxruntime import load_session
from trtforge.runtime.manifest import Manifest
from trtforge.runtime.tensorrt.profiles import Shapes, part_shapes


@dataclass
class BuiltBackend:
    """Runs the host's parts as they ship. A subclass says what runs in place of each engine."""

    folder: Path
    manifest: Manifest

    def load_engine(self, number: int, part: Part | None) -> Graph:
        """A real engine, or its emulation."""
        raise NotImplementedError

    def load(self, number: int, part: Part | None) -> Graph:
        """As `Backend` says."""
        if part and part.runs_on == "host":
            return self._load_on_host(number)
        engine = self.load_engine(number, part)
        if part and part.ragged:
            shapes = part_shapes(self.manifest.interface, part, *self.manifest.batch_range)
            return _within(shapes, engine, functools.cache(lambda: self._load_on_host(number)))
        return engine

    @property
    def libraries(self) -> list[Path]:
        """Those of ONNX Runtime's custom operators."""
        return [self.folder / name for name in self.manifest.host_libraries]

    def _load_on_host(self, number: int) -> Graph:
        files = [self.folder / name for name in self.manifest.host_files(number)]
        threads = 1 if len(files) > 1 else 0  # Each branch has a thread, or one has them all.
        sessions = [load_session(file, self.libraries, threads) for file in files]
        apply: Callable[..., Iterable[Arrays]] = ThreadPoolExecutor().map if threads else map

        def run(feed: Arrays, _: int | None) -> Arrays:
            with explained("the model's part on the host failed.", "Check the inputs.", RunError):
                done = apply(lambda session: session(feed), sessions)
                return {name: array for outputs in done for name, array in outputs.items()}

        return Graph({name for session in sessions for name in session.inputs}, run)


def _within(shapes: Shapes, engine: Graph, open_on_host: Callable[[], Graph]) -> Graph:
    """The data may choose a size that the engine was not built for, such as no boxes at all."""
    warned: set[str] = set()

    def run(feed: Arrays, poison: int | None) -> Arrays:
        for name, array in feed.items():
            low, _, high = shapes[name]
            if not all(a <= n <= b for a, n, b in zip(low, array.shape, high, strict=True)):
                if array.size and not warned:
                    warned.add(name)
                    log.warning(
                        f'"{name}" has shape {list(array.shape)}, and its engine takes {list(low)} '
                        f"to {list(high)}. Such calls run that part on the CPU, which is slower."
                    )
                return open_on_host().run(feed, None)
        return engine.run(feed, poison)

    return Graph(engine.inputs, run, engine.runner)
