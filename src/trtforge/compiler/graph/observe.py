"""The values and shapes of tensors inside a graph, found by running it."""

from collections.abc import Iterable, Sequence
from functools import cached_property

from onnx import ModelProto, ValueInfoProto, helper

from trtforge.compiler.graph import edit, files
from trtforge.compiler.graph.session import Session
from trtforge.compiler.graph.walk import attribute, producers
from trtforge.compiler.graph.widen import widened
from trtforge.core.tensors import Arrays, Shape


def values_of(
    model: ModelProto, names: Iterable[str], feed: Arrays, libraries: Sequence[str] = ()
) -> Arrays:
    """Return the values of some tensors in one run."""
    return _run(widened(model), list(names), feed, libraries)


def shapes_of(
    model: ModelProto, names: Iterable[str], feed: Arrays, libraries: Sequence[str] = ()
) -> dict[str, Shape]:
    """Return the shapes of some tensors for a feed. The graph runs only if ONNX cannot tell."""
    wanted, bare = list(names), files.skeleton(model)[0]
    edit.size_inputs(bare, {name: array.shape for name, array in feed.items()})
    types = {name: value.type.tensor_type for name, value in edit.inferred(bare).items()}
    known = {
        name: tuple(dim.dim_value for dim in kind.shape.dim)
        for name, kind in types.items()
        if kind.HasField("shape") and all(dim.dim_value > 0 for dim in kind.shape.dim)
    }
    # ONNX and ONNX Runtime differ on the last window of a pool that rounds up.
    rounds_up = any(attribute(node, "ceil_mode", 0) for node in bare.graph.node)
    if known.keys() >= {*wanted} and not rounds_up:
        return {name: known[name] for name in wanted}
    return _observed(model, wanted, [], feed, libraries)[0]


class Observed:
    """A graph and what one run shows of it. A run costs as much as writing out all its weights."""

    def __init__(self, model: ModelProto, feed: Arrays, libraries: Sequence[str] = ()) -> None:
        self.model, self.feed, self.libraries = model, feed, libraries

    @cached_property
    def inferred(self) -> dict[str, ValueInfoProto]:
        """The types and sizes that hold for any feed."""
        return edit.inferred(self.model)

    @cached_property
    def types(self) -> dict[str, int]:
        """Each tensor's ONNX element type, where it can be worked out."""
        return {name: value.type.tensor_type.elem_type for name, value in self.inferred.items()}

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """Every tensor's shape in the run."""
        return {t.name: tuple(t.dims) for t in self.model.graph.initializer} | self._found[0]

    @property
    def outputs(self) -> Arrays:
        """The graph's own outputs in the run."""
        return self._found[1]

    def values(self, names: Iterable[str]) -> Arrays:
        """Return some tensors' values, from a further run."""
        return values_of(self.model, names, self.feed, self.libraries)

    @cached_property
    def _found(self) -> tuple[dict[str, Shape], Arrays]:
        graph = self.model.graph
        names = (name for name in [*self.feed, *producers(graph)] if self.types.get(name))
        outputs = [output.name for output in graph.output]
        return _observed(self.model, names, outputs, self.feed, self.libraries)


def _observed(
    model: ModelProto,
    measured: Iterable[str],
    kept: Sequence[str],
    feed: Arrays,
    libraries: Sequence[str],
) -> tuple[dict[str, Shape], Arrays]:
    """The shapes of the `measured` tensors, and the values of those `kept`."""
    probe, wanted = widened(model), {f"{name}/observed_shape": name for name in measured}
    # ONNX Runtime works towards the last of these first, and holds a tensor until it is measured.
    for shape, name in reversed(wanted.items()):
        probe.graph.node.append(helper.make_node("Shape", [name], [shape]))
    found = _run(probe, [*wanted, *kept], feed, libraries)
    shapes = {name: tuple(found[shape].tolist()) for shape, name in wanted.items()}
    return shapes, {name: found[name] for name in kept}


def _run(probe: ModelProto, names: list[str], feed: Arrays, libraries: Sequence[str]) -> Arrays:
    edit.add_outputs(probe, names)
    outputs = Session(probe, libraries)(feed)
    return {name: outputs[name] for name in names}
