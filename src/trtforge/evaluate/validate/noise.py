"""The reference on an item with a little noise added, which shows whether it is steady there."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trtforge.core.batching import Interface
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.core.samples import Infer, Sample, infer_each
from trtforge.core.tensors import is_float

DRAWS = 4
# Only in these do all values have one scale, so that a share of their spread is small for each.
SIGNALS = ("image", "audio")


@dataclass
class NoisyReference:
    """Most cells never need it, so `open_reference` is called on first use."""

    open_reference: Callable[[], Infer]
    interface: Interface
    preprocessing: Preprocessing

    def outputs(self, windows: Sequence[Sample], share: float) -> Iterator[list[Sample]]:
        """The outputs for each of a few draws of noise, whose size is a share of the signal's."""
        name, ports = self.preprocessing.inputs[0], self.interface
        if self.preprocessing.kind not in SIGNALS or not is_float(windows[0].arrays[name].dtype):
            return
        random = np.random.default_rng(0)

        def with_noise(window: Sample) -> Sample:
            signal = window.arrays[name]
            noise = share * signal.std() * random.standard_normal(signal.shape)
            return window.holding(window.arrays | {name: (signal + noise).astype(signal.dtype)})

        for _ in range(DRAWS):
            noisy, batch = map(with_noise, windows), ports.only_batch or 1
            yield list(infer_each(self._infer, noisy, ports.inputs, ports.outputs, batch))

    @cached_property
    def _infer(self) -> Infer:
        return self.open_reference()
