"""How much error at the outputs each layer adds when it alone is lowered."""

import heapq
import math
import time
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from trtforge.compiler.graph import edit
from trtforge.compiler.graph.choices import find_choices, with_given_choices
from trtforge.compiler.graph.discrete_outputs import find_origins
from trtforge.compiler.graph.session import Session
from trtforge.compiler.graph.walk import activations, graphs, nodes, producers, subgraphs
from trtforge.compiler.graph.widen import EXACT, FLOAT, cast, widened
from trtforge.compiler.precision.emulate import emulator
from trtforge.compiler.precision.half_sums import long_sums, sum_error, widenable
from trtforge.compiler.precision.lower import Lowering
from trtforge.compiler.precision.quantizers import quantized_nodes
from trtforge.compiler.precision.sixteen_bit import HALF_TYPES
from trtforge.compiler.precision.subgraphs import flattened
from trtforge.core.precisions import QUANTIZED
from trtforge.core.tensors import Arrays, is_float, relative_error

GATES = "trtforge/gates"
# Up to this many layers are each tried. Past it, groups are split until the worst are found.
TRY_ALL = 80
FEWEST_GROUPS = 8
RANKED = 32


class Sensitivity:
    """One emulated graph in which every layer has a switch, so a trial costs only a run."""

    def __init__(
        self, lowering: Lowering, feeds: Sequence[Arrays], kept: Collection[str] = ()
    ) -> None:
        quantizes = lowering.precision in QUANTIZED
        model = widened(lowering.quantized[0] if quantizes else lowering.unmasked[0])
        edit.add_outputs(model, (n for w in find_origins(model).values() for n in w.tensors))
        own, libraries = {n.name for n in model.graph.node}, lowering.settings.onnxruntime_ops
        model, feeds = _with_fixed_choices(model, feeds, libraries)
        added = {node.name for node in model.graph.node} - own
        skipped = {*kept, *lowering.out_of_range, *lowering.needing_digits, *added}
        self._lowering, self._outputs = lowering, [value.name for value in model.graph.output]
        if quantizes:
            self.layers = _gate_quantizers(model, skipped)
        else:
            half = HALF_TYPES[lowering.half]
            self.layers = _gate_rounding(model, skipped, half, _sums_in_fp16(model, lowering))
        model.graph.input.append(
            helper.make_tensor_value_info(GATES, TensorProto.BOOL, [len(self.layers)])
        )
        self._session, self._feeds = Session(model, libraries), list(feeds)
        started = time.monotonic()
        self._exact = self._run(())
        self._seconds_a_feed = (time.monotonic() - started) / len(feeds)

    def error(self, lowered: Collection[str]) -> float:
        """The largest relative error in any output, with just these layers lowered."""
        return self._distance(self._run(lowered))

    def error_of_tf32(self) -> float:
        """The error that stays with every layer of a 16-bit graph kept in fp32."""
        lowering, libraries = self._lowering, self._lowering.settings.onnxruntime_ops
        model = widened(lowering.unmasked[0])
        model = lowering.with_exact_products(model, lowering.costs)[0]
        edit.add_outputs(model, (n for w in find_origins(model).values() for n in w.tensors))
        session = emulator(_with_fixed_choices(model, [], libraries)[0], True, libraries)
        return self._distance(list(map(session, self._feeds)))

    def ranking(self, seconds: float = math.inf) -> list[tuple[str, float]]:
        """Layers with their errors, the worst first.

        To fit in `seconds`, it leaves out the last feeds, and then ranks larger groups as wholes.
        It then spends its runs on the groups with much work, since the others are cheap to keep.
        """
        deadline, runs = time.monotonic() + seconds, max(0, seconds) / self._seconds_a_feed
        feeds = int(np.clip(runs / (2 * TRY_ALL), 1, len(self._feeds)))
        del self._feeds[feeds:], self._exact[feeds:]
        size = math.ceil(len(self.layers) / np.clip(runs / 2, FEWEST_GROUPS, TRY_ALL)) or 1
        groups = [self.layers[at : at + size] for at in range(0, len(self.layers), size)]
        costs = self._lowering.costs if runs < 2 * TRY_ALL else {}

        def measured(group: list[str]) -> tuple[float, int, float, list[str]]:
            error, work = self.error(group), 1 + sum(costs.get(layer, 0) for layer in group)
            return -error * math.sqrt(work), self.layers.index(group[0]), error, group

        heap = sorted(map(measured, groups))
        ranked: list[tuple[str, float]] = []
        while heap:
            *_, error, group = heapq.heappop(heap)
            if len(group) == 1 or len(ranked) >= RANKED or time.monotonic() > deadline:
                ranked += [(layer, error / math.sqrt(len(group))) for layer in group]
                continue
            for half in (group[: len(group) // 2], group[len(group) // 2 :]):
                heapq.heappush(heap, measured(half))
        return sorted(ranked, key=lambda item: -item[1])

    def _run(self, lowered: Collection[str]) -> list[Arrays]:
        gates = np.array([layer in lowered for layer in self.layers], bool)
        return [self._session(feed | {GATES: gates}) for feed in self._feeds]

    def _distance(self, runs: Sequence[Arrays]) -> float:
        sides = runs, self._exact
        return max(_error(*([run[n] for run in side] for side in sides)) for n in self._outputs)


def _with_fixed_choices(
    model: ModelProto, feeds: Sequence[Arrays], libraries: Sequence[str]
) -> tuple[ModelProto, Sequence[Arrays]]:
    """A tie that flips would drown every error. So each choice is fed, and its scores count."""
    if not (choices := find_choices(model)):
        return model, feeds
    choosers, types = {choice.node for choice in choices}, edit.element_types(model)
    scores = [name for node in model.graph.node if node.name in choosers for name in node.input]
    fixed, exact = with_given_choices(model, choices), edit.copy(model)
    del fixed.graph.output[len(model.graph.output) :]
    moving = activations(model.graph)
    edit.add_outputs(fixed, (n for n in scores if n in moving and types.get(n) == FLOAT))
    edit.prune(fixed.graph)
    edit.add_outputs(exact, (choice.result for choice in choices))
    runs = map(Session(exact, libraries), feeds) if feeds else ()
    return fixed, [
        feed | {choice.given: run[choice.result] for choice in choices}
        for feed, run in zip(feeds, runs, strict=True)
    ]


def _error(actual: Sequence[np.ndarray], exact: Sequence[np.ndarray]) -> float:
    got, want = (np.concatenate([a.ravel() for a in side]) for side in (actual, exact))
    if got.shape != want.shape:
        return math.inf
    if not is_float(want.dtype):
        return float(np.mean(got != want)) / 10 if want.size else 0.0
    return relative_error(got, want)


def _gate_quantizers(model: ModelProto, skipped: Collection[str]) -> list[str]:
    graph, made_by = model.graph, producers(model.graph)
    quantized = {node.name for node in quantized_nodes(model)}
    layers, rewritten = [], []
    for node in graph.node:
        if node.name in quantized:
            layers += [] if node.name in skipped else [node.name]
            for index, name in enumerate(node.input):
                if name in made_by and made_by[name].op_type == "DequantizeLinear":
                    pair = [made_by[made_by[name].input[0]], made_by[name]]
                    node.input[index] = pair[0].input[0]
                    if node.name not in skipped:
                        node.input[index] = gated = f"{node.name}/in_{index}"
                        steps = _renamed(pair, gated)
                        rewritten += _switch(model, len(layers) - 1, pair[0].input[0], steps, gated)
        rewritten.append(node)
    edit.set_nodes(graph, rewritten)
    edit.prune(graph)
    return layers


def _sums_in_fp16(model: ModelProto, lowering: Lowering) -> dict[str, int]:
    """The terms of each layer of an fp32 graph that this lowering would add up in fp16."""
    if lowering.half != "fp16":
        return {}
    sums = long_sums(model, FLOAT)
    exact = widenable(model, sums) if lowering.fp32_sums else set()
    return {name: terms for name, terms in sums.items() if name not in exact}


def _gate_rounding(
    model: ModelProto, skipped: Collection[str], half: int, sums: Mapping[str, int]
) -> list[str]:
    """A layer answers for its sums and results, and for the weights and model inputs it reads."""
    floats = {name for name, kind in edit.element_types(model).items() if kind == FLOAT}
    moving = activations(flattened(model).graph)
    computed = {name for node in nodes(model.graph) for name in node.output}
    layers: list[str] = []

    def rounding(source: str, target: str, terms: int = 0) -> list[NodeProto]:
        steps = sum_error(source, f"{target}/sum", terms) if terms else []
        steps.append(cast(f"{target}/sum" if terms else source, f"{target}/half", half))
        steps.append(cast(f"{target}/half", f"{target}/wide", FLOAT))
        return _switch(model, len(layers) - 1, source, steps, target)

    for graph in reversed(list(graphs(model.graph))):
        rewritten = []
        for node in graph.node:
            fresh = [i for i, n in enumerate(node.input) if n in floats and n not in computed]
            results = [i for i, n in enumerate(node.output) if n in floats and n in moving]
            is_exact = subgraphs(node) or (node.op_type in EXACT and not fresh)
            if node.name in skipped or not results or is_exact:
                rewritten.append(node)
                continue
            layers.append(node.name)
            after = []
            for index in fresh if node.op_type != "Resize" else set(fresh) & {0}:
                rewritten += rounding(node.input[index], f"{node.name}/in_{index}")
                node.input[index] = f"{node.name}/in_{index}"
            for index in results:
                terms = sums.get(node.name, 0)
                after += rounding(f"{node.name}/out_{index}", node.output[index], terms)
                node.output[index] = f"{node.name}/out_{index}"
            rewritten += [node, *after]
        edit.set_nodes(graph, rewritten)
    return layers


def _renamed(chain: Sequence[NodeProto], target: str) -> list[NodeProto]:
    """Copies of some nodes that each read the one before, with outputs named after `target`."""
    source, steps = chain[0].input[0], list[NodeProto]()
    for number, node in enumerate(chain):
        inputs = [steps[-1].output[0] if steps else source, *node.input[1:]]
        steps.append(helper.make_node(node.op_type, inputs, [f"{target}/step_{number}"]))
        steps[-1].attribute.extend(node.attribute)
    return steps


def _switch(
    model: ModelProto, gate: int, source: str, steps: list[NodeProto], target: str
) -> list[NodeProto]:
    """`target` is the last step's result where the gate is on, and otherwise `source`."""
    branches = {
        "then_branch": steps,
        "else_branch": [helper.make_node("Identity", [source], [f"{target}/same"])],
    }
    graphs = {
        key: helper.make_graph(
            body, key, [], [helper.make_tensor_value_info(body[-1].output[0], FLOAT, None)]
        )
        for key, body in branches.items()
    }
    model.graph.initializer.append(numpy_helper.from_array(np.array(gate), f"{target}/gate"))
    return [
        helper.make_node("Gather", [GATES, f"{target}/gate"], [f"{target}/on"]),
        helper.make_node("If", [f"{target}/on"], [target], **graphs),
    ]
