"""A bundle's self-check: seeded inputs, and the outputs that the fp32 graph gives for them.

TensorRT-RTX compiles its kernels on the card that loads an engine, so another card, driver or
runtime runs code that validation never saw. Each limit is a multiple of the error that the
validated engine had on the same inputs.
"""

import base64
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from pydantic import BaseModel

from trtforge.core import tensors
from trtforge.core.errors import RunError
from trtforge.core.samples import Infer
from trtforge.core.stored import Document
from trtforge.core.tensors import Array, Arrays
from trtforge.runtime.checks.seeded import Ports, SeededInput, candidate_inputs, draw_feed
from trtforge.runtime.drivers import make_driver
from trtforge.runtime.manifest import Manifest
from trtforge.runtime.tensorrt.profiles import part_shapes

LEAST_ROWS = 3
STORED_VALUES = 2**15
LEAST_VALUES_IN_A_ROW = 128

MARGIN = 5
FEW_VALUES, MARGIN_FOR_FEW = 64, 12
# An output that is noisier than the first figure shows nothing. No limit is above the second.
NOISIEST, LOOSEST = 0.2, 0.6
TIGHTEST, TIGHTEST_FOR_INTEGERS = 1e-3, 0.05
GOOD_ENOUGH = 0.1
GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


@dataclass
class Discontinuities:
    """The outputs in which a rounding error can cause a jump."""

    reordered: Collection[str] = ()
    """These follow a choice such as TopK, so their values may come in another order."""
    thresholded: Collection[str] = ()
    """These follow a comparison or a rounding, which may flip in some row."""


class ExpectedOutput(BaseModel):
    """Some of the values in each row of one output."""

    values: str
    """Little-endian fp32, row after row, in base 64."""
    is_float: bool
    is_sorted: bool
    """Each row was sorted before its values were picked."""
    may_flip: bool
    """The median row decides, and not the worst."""
    limit: float = 0

    def error(self, runs: Sequence[Array], batch: int) -> float:
        """How far some runs' outputs are from these."""
        actual = _picked(runs, batch, self.is_sorted)
        expected = np.frombuffer(base64.b64decode(self.values), "<f4")
        if actual.size != expected.size or np.isnan(actual).any():
            return math.inf
        expected = expected.reshape(actual.shape)
        rows = _float_errors(actual, expected) if self.is_float else (actual != expected).mean(1)
        return float(np.quantile(rows, 0.5 if self.may_flip else 1, method="lower"))


class Case(BaseModel):
    """The check of one engine, or of a whole model."""

    part: int | None
    """The number of a split model's part. None is the whole model."""
    batch: int
    inputs: dict[str, SeededInput]
    outputs: dict[str, ExpectedOutput] = {}

    def feeds(self) -> list[Arrays]:
        """The batches to run."""
        return [draw_feed(self.inputs, seed) for seed in range(-(-LEAST_ROWS // self.batch))]

    def problems(self, infer: Infer) -> list[str]:
        """Each output that is further from the expected one than its limit allows."""
        runs, problems = list(map(infer, self.feeds())), []
        for name, expected in self.outputs.items():
            is_there = all(name in run for run in runs)
            error = (
                expected.error([run[name] for run in runs], self.batch) if is_there else math.inf
            )
            if math.isinf(error):
                problems.append(f'Output "{name}" is missing, misshapen or not finite.')
            elif error > expected.limit:
                problems.append(
                    f'Output "{name}" is off by {100 * error:.3g}%, and the limit is '
                    f"{100 * expected.limit:.3g}%."
                )
        return problems


class SelfCheck(Document):
    """The cases that a bundle checks where it is loaded."""

    FILE: ClassVar[str] = "self_check.json"

    cases: list[Case]


def whole_ports(manifest: Manifest) -> Ports:
    """The model's inputs at their `opt` shapes, with those that its driver adds for the check."""
    interface = manifest.interface.served
    ports = {name: (p.dtype, manifest.shapes[name][1]) for name, p in interface.inputs.items()}
    return ports | make_driver(interface.driver).checked_inputs(manifest.batch_range[1])


def part_ports(manifest: Manifest, number: int, dtypes: Mapping[str, str]) -> Ports:
    """The inputs of one engine of a split model, at their `opt` shapes."""
    interface = manifest.interface
    shapes = part_shapes(interface, interface.parts[number], *manifest.batch_range)
    return {name: (dtype, shapes[name][1]) for name, dtype in dtypes.items()}


def compared_outputs(manifest: Manifest, part: int | None) -> list[str]:
    """The outputs of one part or, for None, those by which the whole model is compared."""
    interface = manifest.interface
    if part is not None:
        return list(interface.parts[part].outputs)
    return list(make_driver(interface.driver).checked_outputs or interface.outputs)


def candidate_cases(
    manifest: Manifest,
    part: int | None,
    ports: Ports,
    reference: Infer,
    sound: Infer,
    tightest: float,
    jumps: Discontinuities,
) -> Iterator[Case]:
    """A case for each guess at the inputs on which `reference` runs and shows something.

    `sound` is a way to run the model that is known to be good. Its errors set the limits, none of
    which is below `tightest`.
    """
    for inputs in candidate_inputs(ports):
        case = Case(part=part, batch=manifest.batch_range[1], inputs=inputs)
        feeds = case.feeds()
        try:
            expected = list(map(reference, feeds))
            actual = list(map(sound, feeds))
        except RunError:
            continue
        for name in compared_outputs(manifest, part):
            runs = [run[name] for run in expected], [run[name] for run in actual]
            flips, is_reordered = name in jumps.thresholded, name in jumps.reordered
            for is_sorted in (True,) if is_reordered else (False, True):
                output = _expect(*runs, case.batch, is_sorted, flips or is_sorted, tightest)
                if output:
                    case.outputs[name] = output
                    break
        if case.outputs:
            yield case


def most_telling(cases: Iterator[Case], output_count: int) -> Case | None:
    """The first case that holds every output to a tight limit, or else the best there is."""

    def looseness(case: Case) -> float:
        limits = sum(output.limit for output in case.outputs.values())
        return (limits + output_count - len(case.outputs)) / output_count

    seen = []
    for case in cases:
        if looseness(case) <= GOOD_ENOUGH:
            return case
        seen.append(case)
    return min(seen, key=looseness, default=None)


def _expect(
    expected: Sequence[Array],
    actual: Sequence[Array],
    batch: int,
    is_sorted: bool,
    may_flip: bool,
    tightest: float,
) -> ExpectedOutput | None:
    """None where an output could not tell a wrong engine from a sound one."""
    values, is_float = _picked(expected, batch, is_sorted), tensors.is_float(expected[0].dtype)
    if np.isnan(values).any() or not values.any():
        return None
    output = ExpectedOutput(
        values=base64.b64encode(values.astype("<f4").tobytes()).decode(),
        is_float=is_float,
        is_sorted=is_sorted,
        may_flip=may_flip or not is_float,
    )
    if (noise := output.error(actual, batch)) > NOISIEST:
        return None
    margin = MARGIN if values.size >= FEW_VALUES else MARGIN_FOR_FEW
    least = max(tightest, TIGHTEST if is_float else TIGHTEST_FOR_INTEGERS)
    output.limit = min(LOOSEST, max(least, margin * noise))
    return output


def _picked(runs: Sequence[Array], batch: int, is_sorted: bool) -> Array:
    """A row for each sample, of values from all over it. One NaN anywhere makes them all NaN."""
    count, rows = max(LEAST_VALUES_IN_A_ROW, STORED_VALUES // (batch * len(runs))), []
    for run in runs:
        flat = tensors.portable(run).astype(np.float32).ravel()
        if np.isnan(flat).any() or (flat == np.inf).any():
            flat[:] = np.nan
        else:
            flat[tensors.is_fill(flat)] = 0
        for row in np.array_split(flat, batch):
            if is_sorted:  # Quantiles, which compare even where the rows differ in length.
                places = np.linspace(0, len(row) - 1, LEAST_VALUES_IN_A_ROW).round().astype(int)
                rows.append(np.sort(row)[places] if len(row) else np.zeros(len(places), "f"))
            elif len(row) > count:  # Even steps could land on one channel alone.
                rows.append(row[(np.arange(count) * GOLDEN_RATIO % 1 * len(row)).astype(int)])
            else:
                rows.append(np.resize(row, max(1, -(-len(flat) // batch)))[:count])
    shortest = min(map(len, rows))
    return np.stack([row[:shortest] for row in rows])


def _float_errors(actual: Array, expected: Array) -> Array:
    """Each row's error, also on a logarithmic scale, where small values count as much as large."""
    got, want = actual.astype(np.float64), expected.astype(np.float64)
    small = np.quantile(np.abs(want[want != 0]), 0.1)
    errors = []
    for ours, theirs in ((got, want), (np.arcsinh(got / small), np.arcsinh(want / small))):
        size = np.sqrt(np.mean(theirs**2))
        if theirs.size >= FEW_VALUES:
            spread = tensors.without_offset(size, theirs.std())
            size = max(spread, tensors.FINEST_SHARE * size)
        errors.append(np.sqrt(np.mean((ours - theirs) ** 2, 1)) / size)
    return np.maximum(*errors)
