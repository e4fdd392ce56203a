"""Which nodes of a graph go to the host, and how the two sides take turns."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping

from onnx import ModelProto, NodeProto

from trtforge.compiler.graph import edit
from trtforge.compiler.graph.ragged import SELECTORS, trace_flow, with_bodies
from trtforge.compiler.graph.walk import reads
from trtforge.compiler.graph.widen import FLOAT
from trtforge.core.batching import Part

FREE_SHARE = 0.05  # Up to here the host may take work that an engine could do, to save a part.
TINY_SHARE = 0.01
VIEWS = {"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
ROUNDERS = {"Ceil", "Floor", "Round", "Sign"}
# In values passed from the GPU: passing one more tensor, and computing one value on the host.
COST_OF_A_TENSOR, COST_ON_THE_HOST = 2**16, 2


class Placing:
    """The assignment of a graph's nodes to engines and to the host.

    Nodes that only work out or change a shape belong to no part: each has its own copy. So no
    engine gives one tensor twice, under two shapes.
    """

    def __init__(
        self, model: ModelProto, refused: Collection[str], costs: Mapping[str, int]
    ) -> None:
        graph, self.flow = model.graph, trace_flow(model, refused)
        self.types, self.results = edit.element_types(model), {v.name for v in graph.output}
        self.share = {name: cost / max(1, sum(costs.values())) for name, cost in costs.items()}
        self.barred = {*refused, *self.flow.selectors}
        self.nodes: dict[str, NodeProto] = {}
        self.needs: dict[str, set[str]] = {}
        roots = {value.name: {value.name} for value in graph.input}
        for node in graph.node:
            needs = {root for name in reads(node) for root in roots.get(name, ())}
            is_view = node.op_type in VIEWS and node.name not in self.barred
            is_placed = any(
                n in self.results or (n in self.flow.values and not is_view) for n in node.output
            )
            roots |= {name: {name} if is_placed else needs for name in node.output if name}
            if is_placed:
                self.nodes[node.name], self.needs[node.name] = node, needs
        self.maker = {out: name for name, node in self.nodes.items() for out in node.output if out}
        self.readers: dict[str, list[str]] = defaultdict(list)
        for name, needs in self.needs.items():
            for tensor in needs:
                self.readers[tensor].append(name)
        self.heavy = {name for name in self.nodes if costs.get(name)} - self.barred
        self.on_host = self.barred | self._decisions()

    def parts(
        self, sizes_of: Callable[[list[str]], Mapping[str, int]], allowed: float
    ) -> list[Part]:
        """Return the parts in running order. `sizes_of` counts some tensors' values."""
        cores = self.heavy or {
            name
            for name in self.nodes.keys() - self.on_host
            if self.needs[name] and self.needs[name].isdisjoint(self.maker)
        }
        before, after = (self._reach(cores, way, self.on_host) for way in (self._up, self._down))
        fixed = {name for name in before | after if not self._is_ragged(name)}
        # Where the data decides sizes, an engine is kept as small as its matmuls allow.
        device = (before & after) | (before & fixed)
        device |= self._worth_keeping(fixed - device, device, sizes_of)
        while True:
            groups = self._in_turns(device)
            parts = [self._part(group, group[0] in device) for group in groups]
            spare = min(allowed, FREE_SHARE) - sum(
                self.share.get(n, 0) for n in {*self.nodes} - device
            )
            engines = sorted(
                (pair for pair in zip(parts, groups, strict=True) if pair[0].runs_on == "engine"),
                key=lambda pair: (pair[0].multiply_adds, len(pair[1])),
            )
            small = (
                group
                for part, group in engines[:-1]
                if part.multiply_adds <= max(0, spare if part.ragged else min(spare, TINY_SHARE))
            )
            if (group := next(small, None)) is None:
                return parts
            device -= {*group}

    def _up(self, name: str) -> Iterable[str]:
        return (self.maker[tensor] for tensor in self.needs[name] if tensor in self.maker)

    def _down(self, name: str) -> Iterable[str]:
        return (reader for tensor in self.nodes[name].output for reader in self.readers[tensor])

    def _reach(
        self, start: set[str], way: Callable[[str], Iterable[str]], walls: set[str]
    ) -> set[str]:
        found, pending = set(start), list(start)
        while pending:
            new = {*way(pending.pop())} - found - walls
            found |= new
            pending += new
        return found

    def _is_ragged(self, name: str) -> bool:
        return not self.flow.ragged.isdisjoint([*self.needs[name], *self.nodes[name].output])

    def _decisions(self) -> set[str]:
        """The comparisons and roundings that lead to a selection.

        With them on the host, an engine hands over only floats that rounding moves a little.
        """

        def decides(node: NodeProto) -> bool:
            from_floats = any(
                self.types.get(n) == FLOAT for n in node.input if n in self.flow.values
            )
            to_others = any(self.types.get(name) != FLOAT for name in node.output if name)
            return node.op_type in ROUNDERS or (from_floats and to_others)

        leading = self._reach(self.flow.selectors, self._up, self.heavy)
        return {name for name in leading if decides(self.nodes[name])}

    def _worth_keeping(
        self, free: set[str], device: set[str], sizes_of: Callable[[list[str]], Mapping[str, int]]
    ) -> set[str]:
        """Of the nodes after an engine's last matmul, those on its side of the cheapest cut."""
        import networkx

        def point(name: str) -> str:
            return f"node {name}" if name in free else "engine" if name in device else "host"

        tensors = [
            tensor for tensor, maker in self.maker.items() if maker in free or maker in device
        ]
        network, sizes = networkx.DiGraph(), sizes_of(tensors)
        network.add_nodes_from(["engine", "host"])
        for tensor in tensors:
            maker, readers = point(self.maker[tensor]), set(map(point, self.readers[tensor]))
            if tensor not in self.results:
                cost = COST_OF_A_TENSOR + sizes[tensor]
                network.add_edge(maker, f"tensor {tensor}", capacity=cost)
                network.add_edges_from((f"tensor {tensor}", r) for r in readers - {"engine"})
            if maker != "engine":
                # An edge with no capacity is never cut: an engine's node needs its inputs there.
                network.add_edges_from((reader, maker) for reader in readers - {"host", "engine"})
                network.add_edge(
                    "engine", f"work {tensor}", capacity=COST_ON_THE_HOST * sizes[tensor]
                )
                network.add_edge(f"work {tensor}", maker)
        kept = networkx.minimum_cut(network, "engine", "host")[1][0]
        return {name for name in free if point(name) in kept}

    def _in_turns(self, device: set[str]) -> list[list[str]]:
        """The host has the even turns. Its nodes go as late as they can, and engines' as early."""
        turn: dict[str, int] = {}
        for name in self.nodes:
            ready = max((turn[maker] for maker in self._up(name)), default=0)
            turn[name] = ready + (ready % 2 != (name in device))
        last = max((number for name, number in turn.items() if name not in device), default=0)
        for name in (name for name in reversed(self.nodes) if name not in device):
            turn[name] = min([last, *(turn[reader] // 2 * 2 for reader in self._down(name))])
        groups: dict[int, list[str]] = defaultdict(list)
        for name, number in turn.items():
            groups[number].append(name)
        return [groups[number] for number in sorted(groups)]

    def _part(self, group: list[str], is_engine: bool) -> Part:
        own = {*group}
        inputs = sorted(
            {t for name in group for t in self.needs[name] if self.maker.get(t) not in own}
        )
        made = (tensor for name in group for tensor in self.nodes[name].output if tensor)
        causes = (with_bodies(self.nodes[name]) for name in group if name in self.barred)
        return Part(
            runs_on="engine" if is_engine else "host",
            inputs=inputs,
            outputs=[t for t in made if t in self.results or not own.issuperset(self.readers[t])],
            multiply_adds=sum(self.share.get(name, 0) for name in group),
            because_of=sorted({_cause(each) for each in causes}),
            ragged=is_engine and not self.flow.ragged.isdisjoint(inputs),
        )


def _cause(nodes: list[NodeProto]) -> str:
    return next((each for each in nodes if each.op_type in SELECTORS), nodes[0]).op_type
