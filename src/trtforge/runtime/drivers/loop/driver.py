"""The driver of a model that generates: an encoder, if it has one, then a step for each token."""

import statistics
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from collections.abc import Generator as Closable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from trtforge.core.batching import Crossing, DriverRecord, Input, Interface, Output, Part
from trtforge.core.errors import TrtforgeError, listed
from trtforge.core.records.dataset import DatasetInfo
from trtforge.core.samples import Sample
from trtforge.core.tensors import Array, Arrays, Shape
from trtforge.runtime.backends.base import Graph
from trtforge.runtime.drivers.base import Clock, Driver, HostTimes, Ports
from trtforge.runtime.drivers.loop import record as names
from trtforge.runtime.drivers.loop.answers import add_answers, check_free_runs
from trtforge.runtime.drivers.loop.generator import Generator, HostSteps
from trtforge.runtime.drivers.loop.on_gpu import DeviceSteps
from trtforge.runtime.drivers.loop.record import (
    CHOICES,
    FORCED,
    IDS,
    LOGITS,
    TOKENS,
    Loop,
    answer_length,
    following,
)
from trtforge.runtime.drivers.loop.sampling import Sampling
from trtforge.runtime.tensorrt.profiles import Bounds

if TYPE_CHECKING:
    from trtforge.runtime.tensorrt.runner import EngineCall

EMULATED_STEPS, CHECKED_STEPS = 12, 4


class LoopDriver(Driver):
    """Its options are a `Loop`. For validation, the exported graph also reads forced tokens."""

    is_in_the_graph = is_memory_bound = owns_shapes = True
    columns = {
        "first_token_ms": "First token ms",
        "token_ms": "Token ms",
        "tokens_per_second": "Tokens/s",
        "times_real_time": "Times real time",
    }
    validation_inputs = (FORCED,)
    checked_outputs = (LOGITS,)

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        self.loop = Loop.model_validate(options)

    def start(self, interface: Interface, graphs: Sequence[Graph]) -> None:
        """On a GPU the state stays there, in execution contexts of the loop's own."""
        super().start(interface, graphs)
        plans = [runner.plan for runner in self.runners]
        self._on_gpu = DeviceSteps(self.loop, plans)
        steps = self._on_gpu if plans else HostSteps(self.loop, graphs)
        self.generator = Generator(self.loop, steps)

    def run(self, feed: Arrays, poison: int | None = None) -> Arrays:
        """Each row's tokens. Given forced tokens, each step's logits and choice too."""
        return self.generator.run(feed)

    def stream(self, feed: Arrays) -> Closable[Array, None, None]:
        """It ends with the first row's answer, since the other rows are padding."""
        return self.generator.tokens(feed, rows=1)

    def sample(self, temperature: float | None, top_p: float | None, seed: int | None) -> None:
        """A temperature of 0 chooses the likeliest token."""
        sampling = Sampling(temperature or 1, 1 if top_p is None else top_p, seed)
        self.generator.sampling = None if temperature == 0 else sampling

    @classmethod
    def check_shapes(cls, keys: Collection[str], inputs: Collection[str]) -> None:
        """Only the lengths of the prompt and of the output can be set."""
        known = ["prompt", "output"] if IDS in inputs else ["output"]
        if unknown := [name for name in keys if name not in known]:
            raise TrtforgeError(
                f"shapes: a model that generates has no {listed(unknown)} to set.",
                f"It has {listed(known)}, in tokens.",
            )

    def own_interface(self, inputs: Mapping[str, Input]) -> Interface:
        """The encoder, if there is one, and the step are its parts."""
        return Interface(
            inputs=dict(inputs),
            outputs=dict.fromkeys((TOKENS, LOGITS, CHOICES), Output(batch_axis=0)),
            parts=loop_parts(self.loop, inputs),
            driver=DriverRecord(name="loop", options=dict(self.options)),
            validation_only=[FORCED, LOGITS, CHOICES],
        )

    def complete_samples(self, data: DatasetInfo, folder: Path) -> None:
        """Each sample gets the reference's answer as its forced tokens."""
        add_answers(self.generator, data, folder)

    @property
    def carried(self) -> dict[str, str]:
        """The caches, and what the encoder makes."""
        caches = {name: following(name) for name in self.loop.caches}
        return caches | {name: name for name in self.loop.encoded}

    @property
    def caches(self) -> list[str]:
        """Each layer's keys and values."""
        return list(self.loop.caches)

    @property
    def output_shapes(self) -> dict[str, Shape]:
        """Answers are padded to the longest that the model may give."""
        return {TOKENS: (-1, self.loop.output)}

    def further_profiles(self, shapes: Mapping[str, Bounds]) -> list[dict[str, Bounds]]:
        """A decoder reads its prompt and its steps in one engine, with a profile for each."""
        return [{**shapes, names.SLOTS: ((1,), (1,), (1,))}] if self.loop.prompt > 1 else []

    @property
    def steps(self) -> int:
        """One for each token."""
        return self.loop.output

    def shortened(self, sample: Arrays) -> Arrays:
        """With only its first few forced tokens."""
        return sample | {FORCED: sample[FORCED][:, :EMULATED_STEPS]}

    def inconsistencies(self, inputs: Iterable[Sample], outputs: Iterable[Sample]) -> list[str]:
        """A free run must choose as a forced one does, while they have read the same tokens."""
        return check_free_runs(inputs, outputs)

    def checked_inputs(self, batch: int) -> Ports:
        """A few tokens to read."""
        return {FORCED: ("int64", (batch, min(CHECKED_STEPS, self.loop.output)))}

    def last_calls(self) -> list["EngineCall"]:
        """One for each encoder, the prefill and the decode step."""
        return self._on_gpu.last_calls()

    def timed_launches(self) -> list[Any]:
        """The decode step, where nearly all of the time goes."""
        return [self._on_gpu.last_step]

    def time(self, rows: Sequence[Sample], clock: Clock) -> HostTimes:
        """Every engine takes as many steps as the reference's longest answer has."""
        feed = {name: np.concatenate([row.arrays[name] for row in rows]) for name in rows[0].arrays}
        lengths = [answer_length(row, self.loop.end_tokens) for row in feed.pop(FORCED)]
        steps, firsts = max(lengths), list[float]()

        def run() -> None:
            started, tokens = time.perf_counter(), self.generator.tokens(feed, steps)
            next(tokens)
            firsts.append(1000 * (time.perf_counter() - started))
            for _ in tokens:
                pass

        runs = clock(run, self.loop.output)
        whole, first = statistics.median(runs), statistics.median(firsts[-len(runs) :])
        audio_seconds = sum(row.about or 0 for row in rows)
        figures = {
            "first_token_ms": first,
            "token_ms": (whole - first) / (steps - 1) if steps > 1 else None,
            "tokens_per_second": 1000 * sum(lengths) / whole,
            "steps": steps,
            "times_real_time": 1000 * audio_seconds / whole if audio_seconds else None,
        }
        return HostTimes(runs, figures)


def loop_parts(loop: Loop, inputs: Iterable[str]) -> list[Part]:
    """A step reads the encoder's mask, beside what the encoder makes."""

    def crossing(shape: Shape) -> Crossing:
        fixed, each = (0, *shape[1:]), (1, *[0] * len(shape[1:]))
        return Crossing(fixed=(fixed,) * 3, per_sample=(each,) * 3)

    shapes = {names.HISTORY: (1, loop.places + 1), names.PADS: (1,), **loop.caches, **loop.encoded}
    crossings = {name: crossing(shape) for name, shape in shapes.items()}
    for name, size in ((names.SLOTS, loop.prompt), (names.BACK, 1)):
        crossings[name] = Crossing(fixed=((size,),) * 3, per_sample=((0,),) * 3)
    given = [name for name in inputs if name != names.FORCED and loop.encoded]
    step = Part(
        runs_on="engine",
        inputs=[*given, *crossings],
        outputs=[*map(following, loop.state), names.STEP_LOGITS, names.SCORES, names.CHOICE],
        multiply_adds=0,
        crossings=crossings,
    )
    encoder = Part(runs_on="engine", inputs=given, outputs=[*loop.encoded], multiply_adds=0)
    return [encoder, step] if loop.encoded else [step]
