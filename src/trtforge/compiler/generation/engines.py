"""The graphs that a loop's engines are built from."""

from onnx import ModelProto

from trtforge.compiler.generation.cache_writes import join_cache_writes
from trtforge.compiler.graph import edit
from trtforge.compiler.graph.parts import part_graph
from trtforge.compiler.graph.walk import attribute, consumers, producers
from trtforge.compiler.graph.widen import HALVES
from trtforge.core.batching import Interface
from trtforge.core.errors import UnsupportedError, listed
from trtforge.core.records.loop import Loop, following


def engine_graphs(model: ModelProto, interface: Interface, loop: Loop) -> list[ModelProto]:
    """Each part of a lowered graph, with the caches in the type that it computes them in."""
    pieces = [part_graph(model, part) for part in interface.parts]
    for piece, part in zip(pieces, interface.parts, strict=True):
        if beyond := {value.name for value in piece.graph.input} - {*part.inputs}:
            raise UnsupportedError(f"A rewrite made the loop's step read {listed(sorted(beyond))}.")
    _narrow_caches(pieces, loop)
    join_cache_writes(pieces[-1], loop)
    return pieces


def _narrow_caches(pieces: list[ModelProto], loop: Loop) -> None:
    """Lowering leaves what passes between parts in fp32, between two casts."""
    step = pieces[-1].graph
    readers, retyped = consumers(step), dict[str, int]()
    made_by = {name: node for piece in pieces for name, node in producers(piece.graph).items()}
    types = {name: kind for piece in pieces for name, kind in edit.element_types(piece).items()}
    sources = {name: following(name) for name in loop.caches} | {n: n for n in loop.encoded}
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
