"""One kernel for a layer's new keys, values and queries, where TensorRT would launch three.

A small model's step is bound by its launches. TensorRT joins kernels that read a small value which
nothing else reads, so each layer gets one: a flag that is always true, and that it cannot fold.
"""

from collections.abc import Sequence

from trtforge.compiler.graph.editor import Editor
from trtforge.compiler.graph.values import Node, Value, made_by
from trtforge.runtime.drivers.loop.record import SLOTS, following

MOVES = ("Cast", "Reshape", "Transpose")


def join_cache_writes(op: Editor, caches: Sequence[str]) -> None:
    """Make each layer of a decode step read its flag, which changes no value."""
    order = {node: number for number, node in enumerate(op.graph)}
    slots = op.by_name[SLOTS]
    # Each flag goes to the front of the graph, so the last layer's is made first.
    for layer, pair in reversed([*enumerate(zip(caches[::2], caches[1::2], strict=True))]):
        keys, values = (_source(op.by_name[following(name)], "Where") for name in pair)
        if not (keys and values) or keys.inputs[0] is not values.inputs[0]:
            continue
        op.name_with(f"{pair[0]}/joined/")
        flag = op.Greater(op.Slice(slots, [0], [1]), [-1 - layer])
        op.insert_after(slots)
        fresh = op.And(keys.inputs[0], flag)
        for write in sorted((keys, values), key=order.__getitem__):
            op.set_input(write, 0, fresh)
        for reader in _users(op, keys.outputs[0]):
            query = _source(reader.inputs[0], "Add", "Mul")  # Rotary positions, or a scale.
            if query and reader.op_type in ("MatMul", "Attention"):
                one = op.Cast(flag, to=op.type_of(query.outputs[0]))
                op.set_input(query, 0, op.Mul(query.inputs[0], one))
                break


def _source(value: Value, *operators: str) -> Node | None:
    while move := made_by(value, *MOVES):
        value = move.inputs[0]
    return made_by(value, *operators)


def _users(op: Editor, value: Value) -> list[Node]:
    found = (_users(op, n.outputs[0]) if n.op_type in MOVES else [n] for n in op.readers(value))
    return [node for own in found for node in own if node.op_type != "Shape"]
