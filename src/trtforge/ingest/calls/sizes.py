"""Which sizes and numbers varied among some recorded calls, and whether one graph serves them."""

import math
import random
import re
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import torch

from trtforge.core.records.call import Argument, ModuleGraph
from trtforge.ingest.calls.record import Form, Kept, Sizes

MOST_POINTS = 1024


def graph_for(form: Form, seen: Sequence[Sizes]) -> ModuleGraph:
    """Return the arguments of a graph that takes all these calls."""
    arguments, groups = list[Argument](), dict[tuple[int, ...], list[tuple[int, int]]]()
    for position, (path, values) in enumerate(
        zip(form.paths, zip(*seen, strict=True), strict=True)
    ):
        name = re.sub(r"^(?=\d|output)", "input_", re.sub(r"\W", "_", path, flags=re.ASCII))
        name += f"_{position}" * any(each.name == name for each in arguments)
        if not isinstance(values[0], tuple):
            is_fixed = len({*values}) == 1 and math.isfinite(values[0])
            arguments.append(Argument(name=name, value=values[0] if is_fixed else None))
            continue
        axes = list(zip(*values, strict=True))
        low, high = tuple(map(min, axes)), tuple(map(max, axes))
        arguments.append(Argument(name=name, min_shape=low, max_shape=high))
        for axis, lengths in enumerate(axes):
            if len({*lengths}) > 1:
                groups.setdefault(lengths, []).append((position, axis))
    equal = [group for group in groups.values() if len(group) > 1]
    return ModuleGraph(structure=form.structure, arguments=arguments, equal_axes=equal)


def thinned(calls: Sequence[Kept], most: int) -> list[Kept]:
    """Return about `most` of the calls, in order: the first, each range's ends, and a sample."""
    lengths = [[length for shape in call.shapes for length in shape] for call in calls]
    chosen = {0}
    for axis in zip(*lengths, strict=True):
        for end in {min(axis), max(axis)} - {axis[number] for number in chosen}:
            chosen.add(axis.index(end))
    # Even steps could land on the same step of a loop in every item.
    others = [number for number in range(len(calls)) if number not in chosen]
    random.Random(0).shuffle(others)
    chosen.update(others[: max(0, most - len(chosen))])
    return [calls[number] for number in sorted(chosen)]


def open_axes(argument: Argument) -> dict[int, range]:
    """Return the sizes of each axis that varies."""
    bounds = enumerate(zip(argument.min_shape, argument.max_shape, strict=True))
    return {axis: range(low, high + 1) for axis, (low, high) in bounds if low < high}


def holds_at_every_size(traced: Any, inputs: Sequence[Argument]) -> bool:
    """Whether each branch that tracing took on a size is taken at all sizes in the ranges.

    Tracing assumes that no size is 1. Such a size is the end of a range, and so is run instead.
    """
    nodes = {node.name: node for node in traced.graph.nodes}
    examples = [nodes[name].meta["val"] for name in traced.graph_signature.user_inputs]
    ranges, environment = dict[Any, range](), None
    for argument, example in zip(inputs, examples, strict=True):
        for axis, sizes in open_axes(argument).items():
            length, sizes = example.shape[axis], range(max(2, sizes.start), sizes.stop)
            if not isinstance(length, torch.SymInt) or length.node.expr.is_number:
                return False
            environment, expression = length.node.shape_env, length.node.expr
            if expression.is_symbol:
                ranges[expression] = sizes
    if environment is None:
        return True
    asserted = [each for group in environment.deferred_runtime_asserts.values() for each in group]
    for condition in {environment.replace(each.expr) for each in (*environment.guards, *asserted)}:
        symbols = sorted(condition.free_symbols, key=str)
        if not ranges.keys() >= {*symbols}:
            return False
        for point in _points([ranges[symbol] for symbol in symbols]):
            if not condition.subs(dict(zip(symbols, point, strict=True))):
                return False
    return True


def _points(ranges: Sequence[range]) -> Iterator[tuple[int, ...]]:
    """All combinations or, of too many, the corners and a seeded sample."""
    if math.prod(map(len, ranges)) <= MOST_POINTS:
        yield from product(*ranges)
        return
    yield from product(*((each[0], each[-1]) for each in ranges))
    draw = random.Random(0)
    for _ in range(MOST_POINTS):
        yield tuple(map(draw.choice, ranges))
