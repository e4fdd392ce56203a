"""Inputs that are made from a seed, and so hold nothing of the user's data."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
from pydantic import BaseModel

from trtforge.core.tensors import Array, Arrays, Shape, is_float
from trtforge.runtime.drivers.loop.record import FORCED

# The range of floats and that of integers, from the most telling to the likeliest to be valid.
RANGES = [
    ((-2, 2), (1, 99)),
    ((0, 1), (1, 9)),
    ((-0.1, 0.1), (0, 1)),
    ((0, 1), (1, 1)),
    ((0, 255), (0, 0)),
]
Ports = Mapping[str, tuple[str, Shape]]
"""The type and the shape of each input."""


class SeededInput(BaseModel):
    """A tensor of uniform values. Those of an integer type include `high`."""

    dtype: str
    shape: Shape
    low: float
    high: float

    def draw(self, seed: tuple[int, ...]) -> Array:
        """NumPy keeps the raw stream of PCG64 the same in every release."""
        bits = np.random.PCG64(seed).random_raw(math.prod(self.shape))
        uniform = ((bits >> np.uint64(40)) / 2**24).reshape(self.shape)
        if is_float(self.dtype):
            return np.asarray(self.low + uniform * (self.high - self.low)).astype(self.dtype)
        whole = np.floor(self.low + uniform * (self.high - self.low + 1))
        return np.asarray(whole).astype(self.dtype)


def draw_feed(inputs: Mapping[str, SeededInput], seed: int) -> Arrays:
    """One batch. The same seed always gives the same one."""
    return {name: each.draw((seed, number)) for number, (name, each) in enumerate(inputs.items())}


def candidate_inputs(ports: Ports) -> Iterator[dict[str, SeededInput]]:
    """Several guesses at what a model takes, since its valid values are not known."""
    for floats, integers in RANGES:
        inputs = {}
        for name, (dtype, shape) in ports.items():
            low, high = _usual_range(name, dtype) or (floats if is_float(dtype) else integers)
            inputs[name] = SeededInput(dtype=dtype, shape=shape, low=low, high=high)
        yield inputs


def _usual_range(name: str, dtype: str) -> tuple[int, int] | None:
    if "mask" in name.lower() and not is_float(dtype):
        return 1, 1
    if dtype == "bool" or name == FORCED or "token_type" in name:
        return 0, 1
    return (0, 255) if dtype == "uint8" else None
