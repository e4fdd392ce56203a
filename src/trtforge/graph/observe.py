"""The values and shapes of tensors inside a graph, found by running it."""

from collections.abc import Iterable, Sequence

from onnx import ModelProto, helper

from trtforge.graph import edit
from trtforge.graph.session import Session
from trtforge.graph.widen import widened
from trtforge.tensors import Arrays, Shape


def values_of(
    model: ModelProto, names: Iterable[str], feed: Arrays, libraries: Sequence[str] = ()
) -> Arrays:
    """The values of some tensors in one run."""
    return _run(widened(model), list(names), feed, libraries)


def shapes_of(
    model: ModelProto, names: Iterable[str], feed: Arrays, libraries: Sequence[str] = ()
) -> dict[str, Shape]:
    """The shapes of some tensors in one run."""
    probe, wanted = widened(model), {f"{name}/observed_shape": name for name in names}
    probe.graph.node.extend(helper.make_node("Shape", [n], [shape]) for shape, n in wanted.items())
    found = _run(probe, list(wanted), feed, libraries)
    return {name: tuple(found[shape].tolist()) for shape, name in wanted.items()}


def _run(probe: ModelProto, names: list[str], feed: Arrays, libraries: Sequence[str]) -> Arrays:
    edit.add_outputs(probe, names)
    outputs = Session(probe, libraries)(feed)
    return {name: outputs[name] for name in names}
