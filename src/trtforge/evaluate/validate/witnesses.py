"""Looking inside a lowered graph, by running a copy that has further outputs."""

from collections.abc import Callable, Iterator, Sequence

from onnx import ModelProto

from trtforge.compiler.graph import edit
from trtforge.compiler.precision.emulate import emulator
from trtforge.core.errors import GraphError, listed
from trtforge.core.tensors import Arrays
from trtforge.evaluate.validate.ties import Batches, Witness


def emulated_witness(
    graph: Callable[[], ModelProto], tf32: bool, libraries: Sequence[str] = ()
) -> Witness:
    """Return the witness of an emulation. `graph` loads the lowered model."""

    def witness(names: Sequence[str], inputs: Batches) -> Iterator[Arrays]:
        session = emulator(exposing(graph(), names), tf32, libraries)
        return (session(inputs.interface.typed(batch.arrays)) for batch in inputs)

    return witness


def exposing(model: ModelProto, names: Sequence[str]) -> ModelProto:
    """Return a copy in which these tensors are outputs too, with their types."""
    types, copy = edit.element_types(model), edit.copy(model)
    if lacking := [name for name in names if not types.get(name)]:
        raise GraphError(f"the lowered graph has no tensor {listed(lacking)}.")
    edit.add_outputs(copy, names)
    for value in copy.graph.output[len(model.graph.output) :]:
        value.type.tensor_type.elem_type = types[value.name]
    return copy
