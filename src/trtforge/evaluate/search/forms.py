"""Equivalent forms of a few layers of a lowered graph: unfused, respelled, or in a wider type."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from onnx import ModelProto, NodeProto

from trtforge.compiler.graph import edit
from trtforge.compiler.graph.spellings import SPELLINGS, respelled, with_unfused
from trtforge.compiler.graph.widen import EXACT, FLOAT, HALVES, cast
from trtforge.compiler.precision.quantizers import unquantize
from trtforge.core.errors import listed

NEIGHBOURS = 1


@dataclass(frozen=True)
class Form:
    """One change to some layers that keeps what they compute."""

    kind: Literal["unfused", "respelled", "wider"]
    layers: tuple[str, ...]
    spelling: str = ""

    def apply(self, model: ModelProto) -> ModelProto | None:
        """A changed copy of a graph that has these layers, or None if nothing would change."""
        if self.kind == "unfused":
            chosen = (node for node in model.graph.node if node.name in self.layers)
            return with_unfused(model, {name for node in chosen for name in node.output if name})
        if self.kind == "wider":
            return _wider(model, self.layers)
        chosen = (node for node in model.graph.node if node.name in self.layers)
        return respelled(model, {n.name: [SPELLINGS[n.op_type][self.spelling]] for n in chosen})

    def everywhere(self, layers: Sequence[NodeProto]) -> "Form":
        """The same change wherever a layer has the same operator and the same neighbours."""

        def surroundings(at: int) -> tuple[str, ...]:
            nearby = range(at - NEIGHBOURS, at + NEIGHBOURS + 1)
            return tuple(layers[n].op_type if 0 <= n < len(layers) else "" for n in nearby)

        wanted = {surroundings(at) for at, node in enumerate(layers) if node.name in self.layers}
        alike = (node.name for at, node in enumerate(layers) if surroundings(at) in wanted)
        return replace(self, layers=tuple(alike))

    def __str__(self) -> str:
        names = listed(self.layers, most=6)
        if self.kind == "unfused":
            return f"nothing is fused after {names}"
        if self.kind == "wider":
            return f"fp32 is used for {names}"
        return f"{names} {'are' if self.layers[1:] else 'is'} written {self.spelling}"


def forms_of(layers: Sequence[NodeProto]) -> Iterator[Form]:
    """Those to try for some consecutive layers, the likely cheapest first.

    The last layers come first, because the error first shows there.
    """
    names = tuple(node.name for node in layers)
    for node in reversed(layers):
        for spelling in SPELLINGS.get(node.op_type, ()):
            yield Form("respelled", (node.name,), spelling)
    yield from (Form("unfused", (name,)) for name in reversed(names[:-1]))
    if names[2:]:
        yield Form("unfused", names)
    yield from (Form("wider", (node.name,)) for node in layers[::-1] if node.op_type not in EXACT)
    if names[1:] or layers[0].op_type in EXACT:
        yield Form("wider", names)


def _wider(model: ModelProto, layers: Collection[str]) -> ModelProto | None:
    new = edit.copy(model)
    unquantize(new, lambda node, _: node.name in layers)
    types, rewritten = edit.element_types(new), []
    for node in new.graph.node:
        chosen, after = node.name in layers, []
        for index, name in enumerate(node.input if chosen else ()):
            if types.get(name) in HALVES:
                node.input[index] = f"{node.name}/input {index} in fp32"
                rewritten.append(cast(name, node.input[index], FLOAT))
        for index, name in enumerate(node.output if chosen else ()):
            if types.get(name) in HALVES:
                node.output[index] = f"{name}/in fp32"
                after.append(cast(node.output[index], name, types[name]))
        rewritten += [node, *after]
    edit.set_nodes(new.graph, rewritten)
    return None if new.graph.node == model.graph.node else new
