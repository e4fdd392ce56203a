"""The driver of a two-tower model: one engine for images and one for texts, which share nothing."""

import statistics
import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from trtforge.core.batching import DriverRecord, Input, Interface, Output, Part, join
from trtforge.core.errors import TrtforgeError, UnsupportedError, listed
from trtforge.core.samples import Sample
from trtforge.core.tensors import Arrays, cast_exactly
from trtforge.runtime.backends.base import Graph
from trtforge.runtime.drivers.base import Clock, Driver, HostTimes

NAME = "towers"


def output_of(tower: str) -> str:
    """The name of a tower's output, which is the one that transformers gives it."""
    return f"{tower}_embeds"


class TowersDriver(Driver):
    """Runs only the towers that a feed has inputs for. Its options are each tower's inputs."""

    is_in_the_graph = True
    columns = {"image_ms": "Image tower ms", "text_ms": "Text tower ms"}

    def start(self, interface: Interface, graphs: Sequence[Graph]) -> None:
        """Validation feeds both towers at once, so it would not see one read the other's input."""
        super().start(interface, graphs)
        for (tower, inputs), graph in zip(self.options.items(), graphs, strict=True):
            if foreign := sorted({*graph.inputs} - {*inputs}):
                raise UnsupportedError(f"The {tower} tower reads {listed(foreign)} too.")

    def run(self, feed: Arrays, poison: int | None = None) -> Arrays:
        """The output of each tower that was fed."""
        return self._run(feed, poison, defaultdict(list))

    def narrowed(self, interface: Interface, given: Collection[str]) -> Interface:
        """Without the tower that none of these inputs is for."""
        parts = [part for part in interface.parts if not {*part.inputs}.isdisjoint(given)]
        if len(parts) != 1:
            return interface
        inputs = {name: interface.inputs[name] for name in parts[0].inputs}
        outputs = {name: interface.outputs[name] for name in parts[0].outputs}
        return interface.model_copy(update={"inputs": inputs, "outputs": outputs, "parts": parts})

    @classmethod
    def check_shapes(cls, keys: Collection[str], inputs: Collection[str]) -> None:
        """There are none to set."""
        if keys:
            raise TrtforgeError(
                f"shapes: a two-tower model has no {listed(keys)} to set. It takes images and "
                "texts at the sizes that its processor gives them.",
                "Remove `shapes`.",
            )

    def own_interface(self, inputs: Mapping[str, Input]) -> Interface:
        """Each tower is a part."""
        return Interface(
            inputs=dict(inputs),
            outputs={output_of(tower): Output(batch_axis=0) for tower in self.options},
            parts=[
                Part(runs_on="engine", inputs=own, outputs=[output_of(tower)], multiply_adds=0)
                for tower, own in self.options.items()
            ],
            driver=DriverRecord(name=NAME, options=dict(self.options)),
        )

    def checked_parts(self, interface: Interface) -> list[int | None]:
        """Each tower alone, as it is served."""
        return list(range(len(interface.parts)))

    def time(self, rows: Sequence[Sample], clock: Clock) -> HostTimes:
        """Both towers, one after the other, and each with its transfers."""
        feed = self.interface.typed(join(self.interface.inputs, [row.arrays for row in rows]))
        seconds = defaultdict[str, list[float]](list)
        runs = clock(lambda: self._run(feed, None, seconds))
        return HostTimes(
            runs, {f"{tower}_ms": 1000 * statistics.median(own) for tower, own in seconds.items()}
        )

    def _run(self, feed: Arrays, poison: int | None, seconds: Mapping[str, list[float]]) -> Arrays:
        ports, outputs = self.interface.inputs, Arrays()
        for (tower, inputs), graph in zip(self.options.items(), self.graphs, strict=True):
            if feed.keys().isdisjoint(inputs):
                continue
            started = time.perf_counter()
            own = {n: cast_exactly(feed[n], np.dtype(ports[n].dtype), n) for n in graph.inputs}
            outputs |= graph.run(own, poison)
            seconds[tower].append(time.perf_counter() - started)
        return outputs
