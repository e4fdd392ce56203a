"""How large each float tensor gets on the calibration samples."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from operator import call

import numpy as np
from onnx import ModelProto, NodeProto, helper

from trtforge.compiler.graph import edit, files
from trtforge.compiler.graph.session import Session
from trtforge.compiler.graph.widen import FLOAT, widened
from trtforge.core.tensors import Array, Arrays
from trtforge.core.threads import map_on_cores

BINS, LEVELS = 2048, 128
# The divergence of a histogram with a few tall spikes is least where most of it is clipped.
MOST_CLIPPED = 1e-4


def peaks(
    model: ModelProto, feeds: Iterable[Arrays], libraries: Sequence[str] = ()
) -> dict[str, float]:
    """The largest magnitude in each float weight, input and node output.

    The graph reduces each tensor as it is made, so none has to be kept.
    """
    probe = widened(model)
    graph, types = probe.graph, edit.element_types(probe)
    found = {
        tensor.name: float(np.abs(files.values(tensor)).max(initial=0))
        for tensor in graph.initializer
        if tensor.data_type == FLOAT
    }
    names = [
        *(value.name for value in graph.input),
        *(n for node in graph.node for n in node.output),
    ]
    watched = [name for name in names if types.get(name) == FLOAT]
    edit.add_outputs(probe, (f"{name}/peak" for name in watched))
    own = len(graph.node)

    @cache
    def session(skips_nan: bool) -> Session:
        del graph.node[own:]
        # ONNX Runtime works towards the last of these first. In the graph's order, it would make
        # every tensor before it reduced any.
        graph.node.extend(node for name in reversed(watched) for node in _peak_of(name, skips_nan))
        return Session(probe, libraries)

    runs = (partial(session(any(np.isnan(a).any() for a in f.values())), f) for f in feeds)
    # A custom operator may not be safe on several threads.
    for outputs in map(call, runs) if libraries else map_on_cores(call, runs):
        for name in watched:
            found[name] = max(found.get(name, 0.0), float(outputs[f"{name}/peak"]))
    return found


def _peak_of(name: str, skips_nan: bool) -> Iterator[NodeProto]:
    """A missing value would hide the others from a maximum, so it can be counted as zero."""
    real = f"{name}/real" if skips_nan else name
    if skips_nan:
        yield helper.make_node("Constant", [], [f"{name}/zero_for_nan"], value_float=0.0)
        yield helper.make_node("IsNaN", [name], [f"{name}/nan"])
        yield helper.make_node("Where", [f"{name}/nan", f"{name}/zero_for_nan", name], [real])
    yield helper.make_node("Abs", [real], [f"{name}/abs"])
    yield helper.make_node("ReduceMax", [f"{name}/abs"], [f"{name}/peak"], keepdims=0)


def entropy_ranges(
    model: ModelProto,
    feeds: Iterable[Arrays],
    peaks: Mapping[str, float],
    libraries: Sequence[str] = (),
) -> dict[str, float]:
    """For each tensor in `peaks`, the range at which quantising loses the least information."""
    probe = widened(model)
    counts = {name: np.zeros(BINS) for name, peak in peaks.items() if 0 < peak < np.inf}
    edit.add_outputs(probe, counts)
    for outputs in map(Session(probe, libraries), feeds):
        for name, histogram in counts.items():
            values = outputs[name]
            sizes = np.abs(values[(values != 0) & np.isfinite(values)])  # Zero is exact anyway.
            bins = np.minimum(sizes / peaks[name] * BINS, BINS - 1).astype(int)
            histogram += np.bincount(bins, minlength=BINS)
    return {name: peaks[name] * bins_to_keep(each) / BINS for name, each in counts.items()}


def bins_to_keep(histogram: Array) -> int:
    """Where to clip a histogram of magnitudes, for the least Kullback-Leibler divergence.

    The divergence is between the clipped values, and what `LEVELS` steps keep of those in range.
    """

    def divergence(end: int) -> float:
        clipped = np.append(histogram[: end - 1], histogram[end - 1 :].sum())
        level, is_used = np.arange(end) * LEVELS // end, clipped > 0
        mass, width = (np.bincount(level, each) for each in (histogram[:end], is_used))
        exact, rounded = clipped[is_used], (mass / np.maximum(width, 1))[level][is_used]
        if not rounded.all():
            return np.inf
        return float(exact @ np.log(exact / rounded * rounded.sum() / exact.sum()))

    tails = np.cumsum(histogram[::-1])[::-1]
    ends = range(len(histogram) - 8, LEVELS - 1, -8)
    allowed = [end for end in ends if tails[end] <= MOST_CLIPPED * tails[0]]
    return min([len(histogram), *allowed], key=divergence)


def shared_across_concats(model: ModelProto, ranges: Mapping[str, float]) -> dict[str, float]:
    """Give a Concat's inputs the range of its result, so that TensorRT need not rescale them."""
    shared = dict(ranges)
    for node in reversed(model.graph.node):
        if node.op_type == "Concat" and shared.get(node.output[0], np.inf) < np.inf:
            for name in shared.keys() & node.input:
                shared[name] = max(shared[name], shared[node.output[0]])
    return shared
