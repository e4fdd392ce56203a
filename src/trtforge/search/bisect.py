"""Find the layer at which an engine parts from the emulation of its own graph.

Marking every tensor as an output would undo the fusions that cause such faults. So the graph is
cut short instead, which leaves all that comes before the cut as it was.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

from onnx import ModelProto, NodeProto, helper

from trtforge.errors import UnsupportedError
from trtforge.graph import edit
from trtforge.graph.session import Session
from trtforge.graph.walk import activations, declared_inputs, producers, reads
from trtforge.precision.emulate import emulator
from trtforge.search.kept_layers import Say, silent
from trtforge.search.pace import Pace
from trtforge.tensors import Arrays, is_float, portable, relative_error

Execute = Callable[[ModelProto, Arrays], Arrays]
# These belong to the layer that reads them.
GLUE = {"Cast", "DequantizeLinear", "QuantizeLinear"}


@dataclass
class Piece:
    model: ModelProto
    feed: Arrays
    layers: list[str]


class Cutter:
    def __init__(self, model: ModelProto, feed: Arrays, tf32: bool = False) -> None:
        self.model, self.feed, self.tf32 = model, feed, tf32
        self._made_by, self._types = producers(model.graph), edit.element_types(model)
        self._moving = activations(model.graph)
        self.layers = [
            node
            for node in model.graph.node
            if node.op_type not in GLUE and node.output[0] in self._moving
        ]

    def piece(self, start: int, stop: int) -> Piece:
        """Layers `start` to `stop`, fed with what emulation gives the first of them."""
        made = {name for node in self.layers[start:stop] for name in node.output if name}
        later = {self._source(n) for node in self.layers[stop:] for n in reads(node)}
        later |= {self._source(output.name) for output in self.model.graph.output}
        part = self._cut(sorted(made & later))
        earlier = {name for node in self.layers[:start] for name in node.output}
        edit.set_nodes(part.graph, [n for n in part.graph.node if earlier.isdisjoint(n.output)])
        edit.prune(part.graph)
        used = {name for node in part.graph.node for name in reads(node)}
        values = (
            self.emulate(self._cut(sorted(earlier & used)))(self.feed) if earlier & used else {}
        )
        values |= {name: array for name, array in self.feed.items() if name in used}
        del part.graph.input[:]
        for name, array in values.items():
            part.graph.input.append(
                helper.make_tensor_value_info(name, self._types[name], array.shape)
            )
        feed = {
            name: values[name].astype(port.dtype) for name, port in declared_inputs(part).items()
        }
        return Piece(part, feed, [node.name for node in self.layers[start:stop]])

    def smallest_wrong_piece(
        self, execute: Execute, tolerance: float, say: Say = silent
    ) -> Piece | None:
        """The fewest consecutive layers on which `execute` differs from emulation."""
        count, pace = len(self.layers), Pace()

        def wrong(start: int, stop: int) -> bool:
            left = pace.left(2 * count.bit_length() + 1 - pace.trials)
            say(f"Trying layers {start + 1} to {stop} of {count} alone{left}.")
            piece = self.piece(start, stop)
            try:
                actual = execute(piece.model, piece.feed)
            except UnsupportedError:  # Not every cut builds, and one that does not shows nothing.
                return False
            expected = self.emulate(piece.model)(piece.feed)
            floats = [name for name, array in expected.items() if is_float(array.dtype)] or expected
            return any(relative_error(portable(actual[n]), expected[n]) > tolerance for n in floats)

        if not wrong(0, count):
            return None
        stop = 1 + bisect_left(range(1, count), True, key=lambda stop: wrong(0, stop))
        start = bisect_left(range(1, stop), True, key=lambda start: not wrong(start, stop))
        return self.piece(start, stop)

    def emulate(self, model: ModelProto) -> Session:
        """A cut graph, on the CPU."""
        return emulator(model, self.tf32)

    def _source(self, name: str) -> str:
        node: NodeProto | None = self._made_by.get(name)
        return self._source(node.input[0]) if node and node.op_type in GLUE else name

    def _cut(self, outputs: list[str]) -> ModelProto:
        part = edit.copy(self.model)
        del part.graph.output[:]
        part.graph.output.extend(
            helper.make_tensor_value_info(n, self._types[n], None) for n in outputs
        )
        edit.prune(part.graph)
        return part
