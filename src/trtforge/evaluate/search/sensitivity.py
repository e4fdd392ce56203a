"""How much error at the outputs each layer adds when it alone is lowered."""

import heapq
import math
from collections.abc import Collection, Sequence

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from trtforge.compiler.graph import edit
from trtforge.compiler.graph.discrete_outputs import find_origins
from trtforge.compiler.graph.session import Session
from trtforge.compiler.graph.walk import activations, producers
from trtforge.compiler.graph.widen import EXACT, FLOAT, cast, widened
from trtforge.compiler.precision.lower import Lowering
from trtforge.compiler.precision.quantizers import quantized_nodes
from trtforge.compiler.precision.sixteen_bit import HALF_TYPES
from trtforge.core.precisions import QUANTIZED
from trtforge.core.tensors import Arrays, is_float, relative_error

GATES = "trtforge/gates"
# Up to this many layers are each tried. Past it, groups are split until the worst are found.
TRY_ALL = 80
RANKED = 32


class Sensitivity:
    """One emulated graph in which every layer has a switch, so a trial costs only a run."""

    def __init__(
        self, lowering: Lowering, feeds: Sequence[Arrays], kept: Collection[str] = ()
    ) -> None:
        quantizes = lowering.precision in QUANTIZED
        model = widened(lowering.quantized[0] if quantizes else lowering.unmasked[0])
        edit.add_outputs(model, (n for w in find_origins(model).values() for n in w.tensors))
        skipped = {*kept, *lowering.out_of_range}
        if quantizes:
            self.layers = _gate_quantizers(model, skipped)
        else:
            self.layers = _gate_rounding(model, skipped, HALF_TYPES[lowering.half])
        model.graph.input.append(
            helper.make_tensor_value_info(GATES, TensorProto.BOOL, [len(self.layers)])
        )
        self._session, self._feeds = Session(model, lowering.settings.onnxruntime_ops), feeds
        self._exact = self._run(())

    def error(self, lowered: Collection[str]) -> float:
        """The largest relative error in any output, with just these layers lowered."""
        pairs = list(zip(self._run(lowered), self._exact, strict=True))
        return max(
            _error([a[name] for a, _ in pairs], [e[name] for _, e in pairs]) for name in pairs[0][1]
        )

    def ranking(self) -> list[tuple[str, float]]:
        """Layers with their errors, the worst first."""
        size = math.ceil(len(self.layers) / TRY_ALL) or 1
        groups = [self.layers[at : at + size] for at in range(0, len(self.layers), size)]
        heap = [(-self.error(group), self.layers.index(group[0]), group) for group in groups]
        heapq.heapify(heap)
        ranked: list[tuple[str, float]] = []
        while heap:
            negative, at, group = heapq.heappop(heap)
            if len(group) == 1 or len(ranked) >= RANKED:
                ranked += [(layer, -negative / math.sqrt(len(group))) for layer in group]
                continue
            middle = len(group) // 2
            for start, half in ((at, group[:middle]), (at + middle, group[middle:])):
                heapq.heappush(heap, (-self.error(half), start, half))
        return sorted(ranked, key=lambda item: -item[1])

    def _run(self, lowered: Collection[str]) -> list[Arrays]:
        gates = np.array([layer in lowered for layer in self.layers], bool)
        return [self._session(feed | {GATES: gates}) for feed in self._feeds]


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
                        rewritten += _switch(model, len(layers) - 1, pair, gated)
        rewritten.append(node)
    edit.set_nodes(graph, rewritten)
    edit.prune(graph)
    return layers


def _gate_rounding(model: ModelProto, skipped: Collection[str], half: int) -> list[str]:
    """A layer answers for its results, and for the weights and model inputs that it reads."""
    graph, types, moving = model.graph, edit.element_types(model), activations(model.graph)
    computed = {name for node in graph.node for name in node.output}
    layers: list[str] = []
    rewritten = []

    def rounding(source: str, target: str) -> list[NodeProto]:
        casts = [
            cast(source, f"{target}/half", half),
            cast(f"{target}/half", f"{target}/wide", FLOAT),
        ]
        return _switch(model, len(layers) - 1, casts, target)

    for node in graph.node:
        fresh = [i for i, n in enumerate(node.input) if types.get(n) == FLOAT and n not in computed]
        results = [i for i, n in enumerate(node.output) if types.get(n) == FLOAT and n in moving]
        if node.name in skipped or not results or (node.op_type in EXACT and not fresh):
            rewritten.append(node)
            continue
        layers.append(node.name)
        after = []
        for index in fresh if node.op_type != "Resize" else set(fresh) & {0}:
            rewritten += rounding(node.input[index], f"{node.name}/in_{index}")
            node.input[index] = f"{node.name}/in_{index}"
        for index in results:
            after += rounding(f"{node.name}/out_{index}", node.output[index])
            node.output[index] = f"{node.name}/out_{index}"
        rewritten += [node, *after]
    edit.set_nodes(graph, rewritten)
    return layers


def _switch(
    model: ModelProto, gate: int, chain: Sequence[NodeProto], target: str
) -> list[NodeProto]:
    """`target` is the chain's result where the gate is on, and otherwise its input."""
    source, steps = chain[0].input[0], list[NodeProto]()
    for number, node in enumerate(chain):
        inputs = [steps[-1].output[0] if steps else source, *node.input[1:]]
        steps.append(helper.make_node(node.op_type, inputs, [f"{target}/step_{number}"]))
        steps[-1].attribute.extend(node.attribute)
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
