"""Splitting a graph into engines, and parts that ONNX Runtime runs on the host."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from onnx import ModelProto, NodeProto, helper, numpy_helper

from trtforge.compiler.graph import edit
from trtforge.compiler.graph.crossings import Observer
from trtforge.compiler.graph.instructions import give_kernels
from trtforge.compiler.graph.multiply_adds import MULTIPLIERS, count_multiply_adds
from trtforge.compiler.graph.observe import shapes_of
from trtforge.compiler.graph.parts import host_nodes, part_graph, part_nodes
from trtforge.compiler.graph.placing import Placing
from trtforge.compiler.graph.ragged import (
    SELECTORS,
    reshapes_by_step,
    selected_outputs,
    trace_flow,
    with_bodies,
)
from trtforge.compiler.graph.session import Session
from trtforge.compiler.graph.walk import SHAPE_READERS, activations, attribute, describe, downstream
from trtforge.compiler.graph.widen import OTHER_FLOATS, widened
from trtforge.core import tensors
from trtforge.core.batching import DriverRecord, Interface, Part, join
from trtforge.core.errors import TrtforgeError, listed
from trtforge.core.tensors import Arrays

MOST_FOLDED = 2**20
MOST_OBSERVED = 16
Refusals = Callable[[ModelProto, Interface, Part], Sequence[str]]
"""The nodes of one part's graph that TensorRT's parser refuses first."""


def known_refusals(model: ModelProto) -> set[str]:
    """Return the nodes that TensorRT would import and not build, or not name, or crash on."""
    foreign = {
        name
        for name, value in edit.inferred(model).items()
        if value.type.HasField("sequence_type")
        or (
            (kind := value.type.tensor_type.elem_type)
            and kind not in OTHER_FLOATS
            and not tensors.exists_in_tensorrt(helper.tensor_dtype_to_np_dtype(kind))
        )
    }

    def is_refused(node: NodeProto) -> bool:
        reduces = (
            node.op_type.startswith("Scatter") and attribute(node, "reduction", b"none") != b"none"
        )
        is_foreign = not foreign.isdisjoint([*node.input, *node.output])
        is_ragged = node.op_type in SELECTORS or reshapes_by_step(node)
        return reduces or is_foreign or is_ragged or node.op_type == "RoiAlign"

    return {node.name for node in model.graph.node if any(map(is_refused, with_bodies(node)))}


@dataclass
class Splitter:
    """Splits a graph that TensorRT cannot run whole into engines and parts for the host."""

    model: ModelProto
    interface: Interface
    samples: Sequence[Arrays]
    libraries: Sequence[str]

    def split(self, refusals: Refusals, allowed: float) -> list[str]:
        """Set the interface's parts, make what passes between them outputs, and return notes."""
        model, interface = self.model, self.interface
        feed = join(interface.inputs, self.samples[:1], interface.only_batch or 1)
        self._fold_constants(feed)
        costs, refused = count_multiply_adds(model, feed, self.libraries), known_refusals(model)
        results = len(model.graph.output)

        def sizes_of(names: list[str]) -> Mapping[str, int]:
            shapes = shapes_of(model, names, feed, self.libraries)
            return {name: math.prod(shape) for name, shape in shapes.items()}

        while True:
            del model.graph.output[results:]
            placing = Placing(model, refused, costs)
            parts = placing.parts(sizes_of, allowed)
            engines = [part for part in parts if part.runs_on == "engine"]
            self._refuse_too_much(parts, placing, allowed)
            self._describe(parts, placing)
            found = {
                n for part in engines for n in refusals(part_graph(model, part), interface, part)
            }
            if found <= refused:
                break
            refused |= found
        interface.parts = parts if len(parts) > 1 else []
        interface.driver = DriverRecord(name="sequence" if interface.parts else "single")
        if not interface.parts:
            return []
        lacking = [n for p in parts if p.runs_on == "host" for n in give_kernels(model, p)]
        return self._notes() + lacking

    def _notes(self) -> list[str]:
        parts = "; then ".join(map(_in_words, self.interface.parts))
        notes = [f"The model runs in parts: {parts}."]
        on_host = host_nodes(self.model, self.interface)
        if uncounted := [
            node.name
            for node in self.model.graph.node
            if node.name in on_host and any(n.op_type in MULTIPLIERS for n in with_bodies(node)[1:])
        ]:
            notes.append(f"Those shares leave out the host's matmuls inside {listed(uncounted)}.")
        return notes

    def _fold_constants(self, feed: Arrays) -> None:
        """Exporters leave much arithmetic on sizes that never change, and TensorRT lacks some."""
        graph, inputs = self.model.graph, self.interface.inputs
        ragged, types = trace_flow(self.model).ragged, edit.element_types(self.model)
        has_range = any(port.min_shape != port.max_shape for port in inputs.values())
        moving = [
            node.output[0]
            for node in graph.node
            if node.op_type in ("QuantizeLinear", "DequantizeLinear")
            or (node.op_type in SHAPE_READERS and (has_range or node.input[0] in ragged))
        ]
        left = downstream(graph, moving) | activations(graph) | {v.name for v in graph.output}
        names = [n for node in graph.node for n in node.output if types.get(n) and n not in left]
        probe = widened(self.model)
        edit.add_outputs(probe, names)
        session, sizes = Session(probe, self.libraries), () if self.interface.only_batch else (2, 5)
        first, *others = map(session, [feed, *(join(inputs, self.samples[:1], n) for n in sizes)])
        same = {
            name: first[name].astype(helper.tensor_dtype_to_np_dtype(types[name]))
            for name in names
            if first[name].size <= MOST_FOLDED
            if all(tensors.relative_error(each[name], first[name]) == 0 for each in others)
        }
        folded = [node for node in graph.node if same.keys() >= {*node.output}]
        graph.initializer.extend(
            numpy_helper.from_array(same[name], name) for node in folded for name in node.output
        )
        edit.set_nodes(graph, [node for node in graph.node if not same.keys() >= {*node.output}])
        edit.prune(graph)

    def _refuse_too_much(self, parts: list[Part], placing: Placing, allowed: float) -> None:
        share = sum(part.multiply_adds for part in parts if part.runs_on == "host")
        barred = [node for node in self.model.graph.node if node.name in placing.barred]
        first = {node.op_type: describe(node) for node in reversed(barred)}
        cause = f"TensorRT cannot run node {', '.join(reversed(first.values()))}"
        if all(part.runs_on == "host" for part in parts):
            raise TrtforgeError(
                f"{cause}, and that leaves nothing for an engine to do.",
                "Run this model in ONNX Runtime, or export it with other operators.",
            )
        if share > allowed + 1e-9:
            enough = math.ceil(100 * share - 1e-7) / 100
            raise TrtforgeError(
                f"{cause}. So {share:.1%} of the multiply-adds would run on the CPU.",
                f"To allow that, set `max_host_share: {enough:g}` for the model in params.yaml.",
            )

    def _describe(self, parts: list[Part], placing: Placing) -> None:
        """Give each crossing tensor its type, and each engine the shapes that it must take."""
        model, interface, flow = self.model, self.interface, placing.flow
        made = [name for part in parts for name in part.outputs]
        selected = selected_outputs(model, flow)
        seen = Observer(model, interface, made, self.samples, self.libraries)
        if seen.not_tensors:
            raise TrtforgeError(
                f"the list {listed(seen.not_tensors)} would have to be kept while an engine runs.",
                "Export the model with a tensor in its place.",
            )
        edit.add_outputs(model, made)
        for value in (value for value in model.graph.output if value.name in made):
            kind = placing.types.get(value.name) or helper.np_dtype_to_tensor_dtype(
                seen.dtypes[value.name]
            )
            value.type.tensor_type.elem_type = kind
            edit.set_dims(value, [None] * len(seen.usual[0][value.name]))
        for part in (part for part in parts if part.runs_on == "engine"):
            part.crossings = seen.crossings([n for n in part.inputs if n in made], flow.ragged)
        last = part_nodes(model, parts[-1]) & flow.selectors
        picked = downstream(
            model.graph, (o for n in model.graph.node if n.name in last for o in n.output)
        )
        for name, port in interface.outputs.items():
            port.selected = name in selected
            axes = seen.ragged_axes(name) if port.selected and name in picked else []
            port.set_axis = axes[0] if axes else None


def _in_words(part: Part) -> str:
    share = f"{part.multiply_adds:.1%} of the multiply-adds"
    if part.runs_on == "engine":
        return f"an engine ({share})"
    place = "in GPU kernels" if part.has_kernels else "on the host"
    return f"{', '.join(part.because_of) or 'some nodes'} {place} ({share})"
