"""The body of a Loop or a Scan, or a branch of an If, as a model that can be run and measured."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property, partial

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, helper

from trtforge.compiler.graph import edit
from trtforge.compiler.graph.session import Session
from trtforge.compiler.graph.walk import attribute, declared, reads, subgraphs
from trtforge.compiler.graph.widen import widened
from trtforge.core.tensors import Arrays

Feeds = Callable[[], Iterable[Arrays]]
"""Gives the same feeds each time that it is called."""


def bodies_run(
    model: ModelProto, feeds: Feeds, libraries: Sequence[str] = (), skipped: Collection[str] = ()
) -> Iterator[tuple[ModelProto, Feeds]]:
    """Yield each body that these feeds reach, nested ones too, with what it is fed at each step.

    The bodies of the nodes named in `skipped` are left out.
    """
    for node in (node for node in model.graph.node if node.name not in skipped):
        for graph in subgraphs(node):
            body = _Body(model, node, graph, libraries)
            steps = partial(body.steps, feeds)
            if (first := next(steps(), None)) is not None:
                alone = body.alone(first)
                yield alone, steps
                yield from bodies_run(alone, steps, libraries)


def scanned_axes(node: NodeProto) -> list[int]:
    """Return the axis along which a Scan steps through each of its last inputs."""
    return attribute(node, "scan_input_axes", [0] * attribute(node, "num_scan_inputs"))


class _Body:
    def __init__(
        self, outer: ModelProto, node: NodeProto, graph: GraphProto, libraries: Sequence[str]
    ) -> None:
        self._outer, self._node, self._graph, self._libraries = outer, node, graph, libraries
        self._parameters = [value.name for value in graph.input]
        self._session: Session | None = None

    def alone(self, feed: Arrays) -> ModelProto:
        """Return the body as a model, whose inputs include what it reads from outside."""
        model = ModelProto(ir_version=self._outer.ir_version, opset_import=self._outer.opset_import)
        model.graph.CopyFrom(self._graph)
        del model.graph.input[:]
        for name, array in feed.items():
            kind = helper.np_dtype_to_tensor_dtype(array.dtype)
            model.graph.input.append(helper.make_tensor_value_info(name, kind, [None] * array.ndim))
        edit.forget_shapes(model)
        return model

    def steps(self, feeds: Feeds) -> Iterator[Arrays]:
        """Yield the inputs of every run of the body."""
        run = {"If": self._branch, "Loop": self._loop, "Scan": self._scan}.get(self._node.op_type)
        if run is not None:
            for feed in feeds():
                yield from run(self._before(feed))

    @cached_property
    def _before(self) -> Session:
        """Gives all that the node reads from the outer graph."""
        probe = widened(self._outer)
        graph = probe.graph
        own = {name for node in graph.node for name in node.output}
        own |= {each.name for each in (*graph.initializer, *graph.input)}
        del graph.output[:]
        edit.add_outputs(probe, (name for name in reads(self._node) if name in own))
        edit.prune(graph)
        return Session(probe, self._libraries)

    def _results(self, feed: Arrays) -> list[np.ndarray]:
        self._session = self._session or Session(widened(self.alone(feed)), self._libraries)
        found = self._session(feed)
        return [found[value.name] for value in self._graph.output]

    def _branch(self, outer: Arrays) -> Iterator[Arrays]:
        taken = "then_branch" if outer[self._node.input[0]].item() else "else_branch"
        if attribute(self._node, taken).output == self._graph.output:
            yield outer

    def _loop(self, outer: Arrays) -> Iterator[Arrays]:
        limit, condition = (outer.get(name) for name in self._node.input[:2])
        states = [outer[name] for name in self._node.input[2:]]
        ranks = [len(declared(value).dims or ()) for value in self._graph.input[:2]]
        goes_on = condition is None or condition.item()
        for number in itertools.count() if limit is None else range(limit.item()):
            if not goes_on:
                return
            counters = np.full([1] * ranks[0], number, np.int64), np.full([1] * ranks[1], True)
            yield (
                feed := {**outer, **dict(zip(self._parameters, [*counters, *states], strict=True))}
            )
            still, *results = self._results(feed)
            goes_on, states = still.item(), [*results[: len(states)]]

    def _scan(self, outer: Arrays) -> Iterator[Arrays]:
        given, axes = [outer[name] for name in self._node.input], scanned_axes(self._node)
        backward = attribute(self._node, "scan_input_directions", [0] * len(axes))
        states, scanned = given[: -len(axes)], zip(given[-len(axes) :], axes, backward, strict=True)
        sequences = [np.moveaxis(x, axis, 0)[:: -1 if back else 1] for x, axis, back in scanned]
        for items in zip(*sequences, strict=True):
            arguments = map(np.asarray, [*states, *items])
            yield (feed := {**outer, **dict(zip(self._parameters, arguments, strict=True))})
            states = self._results(feed)[: len(states)]
