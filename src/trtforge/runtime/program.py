"""A model that runs in parts: engines, and graphs in ONNX Runtime on the host."""

import functools
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from trtforge.core.batching import Interface
from trtforge.core.errors import RunError, explained
from trtforge.core.logs import log
from trtforge.core.tensors import Arrays, cast_exactly
from trtforge.runtime.generation.generator import Generator, HostSteps
from trtforge.runtime.manifest import Manifest
from trtforge.runtime.tensorrt.profiles import Shapes, part_shapes

if TYPE_CHECKING:
    from trtforge.runtime.tensorrt.plan import Plan

SILENT = 4


@dataclass
class Step:
    """One part, on whatever runs it."""

    inputs: Collection[str]
    run: Callable[[Arrays, int | None], Arrays]
    """Takes a feed, and a byte to fill an engine's outputs with first."""
    plan: "Plan | None" = None
    """That of a real engine."""


class Program:
    def __init__(self, interface: Interface, steps: Sequence[Step]) -> None:
        self.interface, self.steps = interface, steps
        self._kept = [*interface.outputs, *interface.handoffs]
        self.seconds = [0.0] * len(steps)
        """What each step took in the last run, its transfers included."""

    def run(self, feed: Arrays, poison: int | None = None) -> Arrays:
        """The model's outputs, and the handoffs that validation looks at."""
        ports = self.interface.inputs
        known = {n: cast_exactly(array, np.dtype(ports[n].dtype), n) for n, array in feed.items()}
        for number, step in enumerate(self.steps):
            started = time.perf_counter()
            known |= step.run({name: known[name] for name in step.inputs}, poison)
            self.seconds[number] = time.perf_counter() - started
        return {name: known[name] for name in self._kept}


def open_program(
    folder: Path, manifest: Manifest, open_engine: Callable[[int], Step]
) -> Program | Generator:
    """`open_engine` gives the step for a part's number: a real engine, or its emulation."""
    interface, steps = manifest.interface, []
    libraries = [folder / name for name in manifest.host_libraries]
    for number, part in enumerate(interface.parts):
        graphs = [folder / name for name in manifest.host_files(number)]
        on_host = functools.partial(_on_host, graphs, libraries)
        if part.runs_on == "host":
            steps.append(on_host())
        elif part.ragged:
            shapes = part_shapes(interface, part, *manifest.batch_range)
            steps.append(_within(shapes, open_engine(number), functools.cache(on_host)))
        else:
            steps.append(open_engine(number))
    if not interface.loop:
        return Program(interface, steps)
    if plans := [step.plan for step in steps if step.plan]:
        from trtforge.runtime.generation.on_gpu import DeviceSteps

        return Generator(interface.loop, DeviceSteps(interface.loop, plans))
    return Generator(interface.loop, HostSteps(interface.loop, steps))


def _on_host(graphs: Sequence[Path], libraries: Sequence[Path]) -> Step:
    """With no optimisations, as in the reference, so that both select the same from the same."""
    with explained("part of this model runs on the host.", "Run: pip install onnxruntime"):
        import onnxruntime
    options = onnxruntime.SessionOptions()
    options.log_severity_level = SILENT
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = int(len(graphs) > 1)  # Each has a thread, or one has them all.
    with explained(f"ONNX Runtime cannot load {graphs[0]}.", "Install a newer onnxruntime."):
        for library in libraries:
            options.register_custom_ops_library(str(library.resolve()))
        sessions = [
            onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"]) for file in graphs
        ]
    reads = {session: [each.name for each in session.get_inputs()] for session in sessions}
    writes = [each.name for session in sessions for each in session.get_outputs()]
    apply: Callable[..., Iterable[Any]] = ThreadPoolExecutor().map if sessions[1:] else map

    def run(feed: Arrays, _: int | None) -> Arrays:
        with explained("the model's part on the host failed.", "Check the inputs.", RunError):
            done = apply(lambda each: each.run(None, {n: feed[n] for n in reads[each]}), sessions)
            return dict(zip(writes, chain.from_iterable(done), strict=True))

    return Step({name for names in reads.values() for name in names}, run)


def _within(shapes: Shapes, engine: Step, open_on_host: Callable[[], Step]) -> Step:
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

    return Step(engine.inputs, run)
