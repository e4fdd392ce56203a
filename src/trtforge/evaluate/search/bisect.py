"""Find the layers in which an engine parts from the emulation of its own graph.

Marking every tensor as an output would undo the fusions that cause such faults. So runs of
consecutive layers are cut out and built alone, many at once, each fed with what emulation gives it.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from onnx import ModelProto, NodeProto, helper

from trtforge.compiler.graph import edit
from trtforge.compiler.graph.walk import activations, declared_inputs, producers, reads
from trtforge.compiler.precision.emulate import emulator
from trtforge.core.batching import chunks
from trtforge.core.tensors import Arrays, is_float, portable, relative_error
from trtforge.evaluate.search.pace import Say, silent

# These belong to the layer that reads them.
GLUE = {"Cast", "DequantizeLinear", "QuantizeLinear"}
SHARES = (1 / 8, 1 / 4, 1 / 2, 3 / 4, 7 / 8)
FEW_LAYERS = 16
Span = tuple[int, int]
"""The number of a first layer, and that of the one after the last."""


@dataclass
class Piece:
    """Some consecutive layers as a graph, with inputs and the outputs that emulation gives."""

    model: ModelProto
    feed: Arrays
    expected: Arrays
    layers: list[str]

    def error(self, actual: Arrays) -> float:
        """The largest relative error in the outputs. Integers count only if there is no float."""
        floats = [name for name, array in self.expected.items() if is_float(array.dtype)]
        errors = (
            relative_error(portable(actual[name]), self.expected[name])
            for name in floats or self.expected
        )
        return max(errors, default=0.0)


Measure = Callable[[Sequence[Piece]], Sequence[float | None]]
"""The error of each piece's engine, or None for one that does not build."""


class Cutter:
    """Cuts a lowered graph into pieces."""

    def __init__(
        self, model: ModelProto, feed: Arrays, tf32: bool = False, libraries: Sequence[str] = ()
    ) -> None:
        self.model, self.feed, self.tf32, self.libraries = model, feed, tf32, libraries
        self._made_by, self._types = producers(model.graph), edit.element_types(model)
        moving = activations(model.graph)
        self.layers = [
            node
            for node in model.graph.node
            if node.op_type not in GLUE and not moving.isdisjoint(node.output)
        ]

    def pieces(self, spans: Sequence[Span]) -> list[Piece]:
        """One emulation of the graph gives the inputs and the outputs of them all."""
        graphs = [self._cut(self._outputs(*span), self.layers[: span[0]]) for span in spans]
        ports = {value.name for each in graphs for value in (*each.graph.input, *each.graph.output)}
        whole = self._cut(sorted(ports - self.feed.keys()), [])
        values = self.feed | emulator(whole, self.tf32, self.libraries)(self.feed)
        pieces = []
        for (start, stop), model in zip(spans, graphs, strict=True):
            for value in model.graph.input:
                edit.set_dims(value, values[value.name].shape)
            feed = {n: values[n].astype(port.dtype) for n, port in declared_inputs(model).items()}
            expected = {value.name: values[value.name] for value in model.graph.output}
            pieces.append(Piece(model, feed, expected, [n.name for n in self.layers[start:stop]]))
        return pieces

    def whole(self) -> Piece:
        """All the layers."""
        return self.pieces([(0, len(self.layers))])[0]

    def smallest_wrong_piece(
        self, measure: Measure, tolerance: float, width: int = 1, say: Say = silent, enough: int = 1
    ) -> Piece | None:
        """The fewest consecutive layers that differ from emulation, or no more than `enough`.

        `width` pieces are measured at once.
        """
        cutter, found = self, None
        while smaller := cutter._wrong_piece(measure, tolerance, width, say, found is None):
            found = smaller
            if len(found.layers) <= enough or len(found.layers) == len(cutter.layers):
                break
            cutter = Cutter(found.model, found.feed, self.tf32, self.libraries)
        return found

    def _wrong_piece(
        self, measure: Measure, tolerance: float, width: int, say: Say, or_whole: bool
    ) -> Piece | None:
        count = len(self.layers)
        spans = [span for span in _spans(count) if or_whole or span != (0, count)]
        for wave in chunks((span for span in spans if self._outputs(*span)), width):
            lengths = sorted({stop - start for start, stop in wave})
            sizes = f"{lengths[0]} to {lengths[-1]}" if lengths[1:] else f"{lengths[0]}"
            say(f"Building {len(wave)} pieces of {sizes} layers, out of {count}.")
            pieces = self.pieces(wave)
            for piece, error in zip(pieces, measure(pieces), strict=True):
                if error is not None and error > tolerance:
                    return piece
        return None

    def _outputs(self, start: int, stop: int) -> list[str]:
        made = {name for node in self.layers[start:stop] for name in node.output if name}
        later = {self._source(name) for node in self.layers[stop:] for name in reads(node)}
        later |= {self._source(output.name) for output in self.model.graph.output}
        return sorted(made & later)

    def _source(self, name: str) -> str:
        node = self._made_by.get(name)
        return self._source(node.input[0]) if node and node.op_type in GLUE else name

    def _cut(self, outputs: Sequence[str], earlier: Iterable[NodeProto]) -> ModelProto:
        """The graph that makes some outputs, from the inputs and the results of earlier layers."""
        whole = self.model.graph
        given = {*self.feed, *(name for node in earlier for name in node.output)}
        needed, pending = set[str](), list(outputs)
        while pending:
            if (name := pending.pop()) not in needed:
                needed.add(name)
                if name in self._made_by and name not in given:
                    pending += reads(self._made_by[name])
        piece = ModelProto(ir_version=self.model.ir_version, opset_import=self.model.opset_import)
        graph, made = piece.graph, needed - given
        graph.name = "piece"
        graph.node.extend(node for node in whole.node if not made.isdisjoint(node.output))
        graph.initializer.extend(tensor for tensor in whole.initializer if tensor.name in needed)
        for ports, names in ((graph.input, sorted(needed & given)), (graph.output, outputs)):
            ports.extend(helper.make_tensor_value_info(n, self._types[n], None) for n in names)
        return piece


def _spans(count: int) -> list[Span]:
    """Runs of layers from short to long, each overlapping the next by half. The last is all."""
    lengths = {math.ceil(count * share) for share in SHARES} | {count}
    lengths |= {count - 1} if 1 < count <= FEW_LAYERS else set()
    spans = []
    for length in sorted(lengths - {0}):
        starts = [*range(0, count - length, -(-length // 2)), count - length]
        spans += [(start, start + length) for start in starts]
    return spans
