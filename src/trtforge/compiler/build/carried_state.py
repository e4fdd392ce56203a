"""The graphs that a model's engines are built from."""

from collections.abc import Mapping

from onnx import ModelProto

from trtforge.compiler.build.cache_writes import join_cache_writes
from trtforge.compiler.build.one_token import sum_products, unfuse_attention
from trtforge.compiler.graph import edit
from trtforge.compiler.graph.editor import edit_in_place
from trtforge.compiler.graph.parts import part_graph
from trtforge.compiler.graph.walk import attribute, consumers, producers
from trtforge.compiler.graph.widen import HALVES
from trtforge.core.batching import Interface
from trtforge.core.errors import UnsupportedError, listed
from trtforge.runtime.drivers import make_driver


def engine_graphs(
    model: ModelProto, interface: Interface, one_row: bool = False
) -> list[ModelProto]:
    """Return each graph of a lowered model, with state carried in the type that computes it.

    With `one_row`, a loop's step takes the forms that suit TensorRT-RTX at batch 1.
    """
    driver, pieces = make_driver(interface.driver), [part_graph(model, p) for p in interface.graphs]
    if not driver.carried:
        return pieces
    for piece, part in zip(pieces, interface.parts, strict=True):
        if beyond := {value.name for value in piece.graph.input} - {*part.inputs}:
            raise UnsupportedError(f"A rewrite made the loop's step read {listed(sorted(beyond))}.")
    _narrow_state(pieces, driver.carried)
    edit_in_place(pieces[-1], lambda op: join_cache_writes(op, driver.caches))
    if one_row:
        edit_in_place(pieces[-1], unfuse_attention, sum_products)
    return pieces


def _narrow_state(pieces: list[ModelProto], sources: Mapping[str, str]) -> None:
    """Lowering leaves what passes between parts in fp32, between two casts."""
    step = pieces[-1].graph
    readers, retyped = consumers(step), dict[str, int]()
    made_by = {name: node for piece in pieces for name, node in producers(piece.graph).items()}
    types = {name: kind for piece in pieces for name, kind in edit.element_types(piece).items()}
    for name, source in sources.items():
        writer = made_by[source]
        half = types.get(writer.input[0], 0) if writer.op_type == "Cast" else 0
        casts = [n for n in readers[name] if n.op_type != "Shape"]
        is_narrow = all(n.op_type == "Cast" and attribute(n, "to") == half for n in casts)
        is_narrow &= all(n.op_type in ("Cast", "Shape") for n in readers[source])
        if half in HALVES and is_narrow:
            retyped |= {name: half, source: half}
            next(each for each in writer.attribute if each.name == "to").i = half
    for value in (value for piece in pieces for value in (*piece.graph.input, *piece.graph.output)):
        value.type.tensor_type.elem_type = retyped.get(value.name, value.type.tensor_type.elem_type)
