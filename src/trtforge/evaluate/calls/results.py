"""Comparing what a call returns with what the original returned, each part by its kind."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from PIL import Image

from trtforge.core.config.limits import Limits
from trtforge.core.errors import TrtforgeError
from trtforge.core.tensors import Array, is_fill, is_float, norm, relative_error
from trtforge.evaluate.validate.findings import Accuracy, OutputAccuracy
from trtforge.evaluate.validate.wording import beside

DEEPEST = 8
IMAGE_LEVELS = 32  # A uint8 array with fewer values holds classes, and is no picture.
FLAT = 0.8  # So does one with a single channel, if this share of its pixels equal their neighbour.
LEAST_MAP = 64  # Integers that may be a mask, whose background would hide any change.
Parts = dict[str, list[Array]]
"""A result's arrays by their path. The entries of a list share one."""


def parts_of(result: Any) -> Parts:
    """Take a result apart into arrays. A text is an array of one string."""
    parts: Parts = defaultdict(list)
    for path, array in _leaves(result, "result", 0):
        parts[path].append(array)
    return dict(parts)


def _leaves(value: Any, path: str, depth: int) -> Iterator[tuple[str, Array]]:
    if isinstance(value, torch.Tensor):
        tensor = value.detach().cpu()
        value = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
    if isinstance(value, list) and len({*map(type, value)}) == 1 and np.isscalar(value[0]):
        value = np.array(value)
    if isinstance(value, Image.Image):
        yield path, np.array(value)
    elif value is None or isinstance(value, bytes | Enum | PurePath):
        yield path, np.array(repr(value))
    elif isinstance(value, np.ndarray) or np.isscalar(value):
        array = np.array(value)
        yield path, np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array
    elif isinstance(value, list):
        for each in value:
            yield from _leaves(each, f"{path}[]", depth + 1)
    elif depth < DEEPEST and (entries := _entries(value)) is not None:
        for key, each in entries:
            yield from _leaves(each, f"{path}.{key}", depth + 1)
    else:
        raise TrtforgeError(
            f"the call's {path} is of the type {type(value).__name__}, which cannot be compared.",
            "Return tensors, arrays, images, texts or numbers, alone or in lists, dicts and "
            "dataclasses.",
        )


def _entries(value: Any) -> Iterable[tuple[object, Any]] | None:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, tuple):
        return zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    if is_dataclass(value):
        return [(each.name, getattr(value, each.name)) for each in fields(value)]
    is_plain = hasattr(value, "__dict__") and not callable(value)
    return vars(value).items() if is_plain else None


def _layout(parts: Parts) -> dict[str, list[tuple[int, ...]]]:
    return {path: [array.shape for array in arrays] for path, arrays in parts.items()}


@dataclass
class _Floats:
    """The errors of one part, over all items."""

    differences: float = 0
    sizes: float = 0
    found: OutputAccuracy = field(default_factory=OutputAccuracy)

    def add(self, actual: Array, expected: Array, item: int) -> None:
        error = relative_error(actual, expected)
        real = ~is_fill(expected)
        with np.errstate(all="ignore"):
            difference = np.abs(actual[real] - expected[real])
        largest = np.abs(expected[real]).max(initial=0)
        # The size that this item's error was measured against, which discounts an offset.
        is_measured = 0 < error < math.inf
        self.sizes += (norm(difference) / error if is_measured else norm(expected[real])) ** 2
        self.differences += norm(difference) ** 2
        if not np.array_equal(is_fill(actual), ~real):
            self.differences = math.inf
        found = self.found
        if largest and error >= (found.worst_sample_error or 0):
            found.worst_sample_error, found.worst_sample = error, item
        if largest:
            worst = float(difference.max() / largest)
            found.worst_element_error = max(found.worst_element_error or 0, worst)

    def figures(self) -> OutputAccuracy:
        """It has none where the error has no size."""
        if not math.isfinite(self.differences) or (self.differences and not self.sizes):
            return OutputAccuracy()
        self.found.relative_error = math.sqrt(self.differences / self.sizes) if self.sizes else 0.0
        return self.found


def _float_problems(path: str, found: OutputAccuracy, limits: Limits) -> list[str]:
    if found.relative_error is None:
        return [f"The call's {path} is not finite, or not zero, where the original's is."]
    for what, key in (
        ("a relative error of", "relative_error"),
        (f"in item {found.worst_sample} an error of", "worst_sample_error"),
        ("in one element an error of", "worst_element_error"),
    ):
        if (error := getattr(found, key) or 0) > getattr(limits, key):
            shown, limit = beside(error, getattr(limits, key))
            return [f"The call's {path} has {what} {shown}, and `{key}` is {limit}."]
    return []


@dataclass
class _Decisions:
    """How many texts, integers or booleans of one part are the original's."""

    same: int = 0
    total: int = 0

    def add(self, actual: Array, expected: Array) -> None:
        counted = np.ones(expected.shape, bool)
        if expected.size >= LEAST_MAP and expected.dtype.kind in "biu":
            values, counts = np.unique(expected, return_counts=True)
            background = False if expected.dtype == bool else values[counts.argmax()]
            counted = (expected != background) | (actual != background)
        self.same += int(np.sum((actual == expected) & counted))
        self.total += int(counted.sum())


def compare_results(actual: Iterable[Parts], expected: Iterable[Parts], limits: Limits) -> Accuracy:
    """Floats and images are judged by their errors, and all else by its agreement."""
    floats, decisions = defaultdict[str, _Floats](_Floats), defaultdict[str, _Decisions](_Decisions)
    judged = defaultdict[str, _Floats](_Floats)  # The same, less what rounding to pixels adds.
    accuracy, misshapen = Accuracy(), list[int]()
    for item, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        accuracy.samples += 1
        if _layout(ours) != _layout(theirs):
            misshapen.append(item)
            continue
        for path, arrays in theirs.items():
            by_kind: dict[bool, list[tuple[Array, Array]]] = defaultdict(list)
            for got, want in zip(ours[path], arrays, strict=True):
                by_kind[_is_continuous(want)].append((got, want))
            for got, want in by_kind[False]:
                decisions[path].add(got, want)
            if pairs := by_kind[True]:
                floats[path].add(*_joined(pairs), item)
                judged[path].add(*_joined([_without_rounding(*pair) for pair in pairs]), item)
    for path, errors in floats.items():
        accuracy.outputs[path] = errors.figures()
        accuracy.problems += _float_problems(path, judged[path].figures(), limits)
    shares = {f"The call's {path}": d.same / d.total for path, d in decisions.items() if d.total}
    for path, counts in decisions.items():
        found = accuracy.outputs.setdefault(path, OutputAccuracy())
        found.agreement = counts.same / counts.total if counts.total else 1.0
    if misshapen:
        what = f"The shape of the results, which first differs in item {misshapen[0]},"
        shares[what] = 1 - len(misshapen) / accuracy.samples
    for what, share in shares.items():
        if share < limits.min_agreement:
            shown, limit = beside(share, limits.min_agreement, percent=True)
            accuracy.problems.append(f"{what} agrees to {shown}, and `min_agreement` is {limit}.")
    accuracy.agreement = min(shares.values(), default=None)
    if floats and not accuracy.broken:
        accuracy.relative_error = max(each.found.relative_error or 0 for each in floats.values())
    return accuracy


def _is_continuous(array: Array) -> bool:
    if array.dtype == np.uint8 and array.ndim > 1:
        has_levels = np.count_nonzero(np.bincount(array.ravel())) >= IMAGE_LEVELS
        is_map = array.ndim == 2 and np.sum(array[1:] == array[:-1]) > FLAT * array.size
        return bool(has_levels and not is_map)
    return is_float(array.dtype)


def _without_rounding(actual: Array, expected: Array) -> tuple[Array, Array]:
    """However small an error is, it may round a pixel to the next level. That step is none."""
    if expected.dtype != np.uint8:
        return actual, expected
    return actual - np.sign(actual.astype(np.float64) - expected), expected


def _joined(pairs: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    actual, expected = (
        np.concatenate([np.ravel(array).astype(np.float64) for array in side])
        for side in zip(*pairs, strict=True)
    )
    return actual, expected
