"""What runs in place of a module's method: an engine, for the calls that it was proven on."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import islice
from typing import Any

import torch

from trtforge.core.errors import brief, listed
from trtforge.core.logs import log
from trtforge.core.records.call import CalledModule, CallProgram, ModuleGraph
from trtforge.serve.calls import trees
from trtforge.serve.calls.engines import TorchEngine, UnprovenCallError
from trtforge.serve.calls.modules import (
    StandIn,
    State,
    find_modules,
    settings_checksums,
    twin,
    weight_checksums,
    weight_marks,
)
from trtforge.serve.calls.spot_check import MOST_MISSES, SpotCheck

WAY_OUT = (
    "Add items that make such a call to the data, and build again. Or give `fallback=True` to "
    "trtforge.apply, which runs such calls in PyTorch."
)
REBUILD = "Build again from the model as it is now, or give `fallback=True` to trtforge.apply."
CPU = torch.device("cpu")
IN_PYTORCH: ContextVar[bool] = ContextVar("in_pytorch", default=False)
"""Set while a module runs in PyTorch as a whole, with every module that it calls."""


@contextmanager
def in_pytorch() -> Iterator[None]:
    """Let every module run as it would without trtforge."""
    token = IN_PYTORCH.set(True)
    try:
        yield
    finally:
        IN_PYTORCH.reset(token)


def has_work(flat: trees.Flat) -> bool:
    """Whether a call has tensors, none of them empty. No other call goes to an engine."""
    sizes = [leaf.numel() for leaf in flat.leaves if isinstance(leaf, torch.Tensor)]
    return bool(sizes) and all(sizes)


def wants_gradients(flat: trees.Flat) -> bool:
    """Whether autograd would follow a call, as it cannot follow an engine."""
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in flat.leaves)


def as_tensor(leaf: Any) -> Any:
    """Return a graph's input for a tensor, or for a number that varies between calls."""
    if isinstance(leaf, torch.Tensor):
        return leaf
    kind = torch.int64 if isinstance(leaf, int) else torch.float32
    return torch.tensor(leaf, dtype=kind, device="cpu")


def put_engines(
    model: Any,
    program: CallProgram,
    engines: Mapping[str, TorchEngine],
    fallback: bool,
    checks: Mapping[str, SpotCheck] | None = None,
) -> list["Replacement"]:
    """Change a model so that it runs on these engines. A graph with none runs in PyTorch.

    The first calls of a graph that is among `checks` are compared with PyTorch's.
    """
    modules = find_modules(model)
    called = [each for each in program.modules if not each.is_opened and each.path in modules]
    placed = [Replacement(modules[each.path], each, engines, fallback) for each in called]
    # Only now, since a stand-in is itself an attribute of its module.
    for each in (each for each in placed if each.has_engine):
        each.watch(modules, program.weights)
        names = (graph.name or "" for graph in each.record.graphs)
        each.checks = {name: checks[name] for name in names if checks and name in checks}
    return placed


class Replacement(StandIn):
    """Checks each call of one method against the recorded ones, and runs the engine that fits."""

    def __init__(
        self, module: Any, record: CalledModule, engines: Mapping[str, TorchEngine], fallback: bool
    ) -> None:
        super().__init__(module, record.method)
        self.record, self._engines, self._fallback = record, engines, fallback
        self.runs: set[str] = set()
        """The names of the graphs whose engines have run."""
        self.checks: Mapping[str, SpotCheck] = {}
        self._bind = trees.binder(self.__wrapped__)
        self.has_engine = any(graph.name in engines for graph in record.graphs)

    def watch(self, modules: Mapping[str, Any], weights: Mapping[str, str]) -> None:
        """Take the module's weights to be the proven ones, until anything in it changes."""
        self._state = State(self.module)
        known = {id(modules[path]): each for path, each in weights.items() if path in modules}
        inside = find_modules(self.module).items()
        self._weights = {path: known[id(each)] for path, each in inside if id(each) in known}
        self._parameters = weight_marks(self.module)
        self._difference = self._find_difference()
        self._first_weight = list(islice(self.module.parameters(), 1))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.has_engine and not IN_PYTORCH.get():
            try:
                flat = self._flatten(args, kwargs)
                if not has_work(flat):
                    return self.__wrapped__(*args, **kwargs)
                if (graph := self._graph_for(flat)).name in self._engines:
                    return self._checked(graph, flat, self._run(graph, flat))
            except UnprovenCallError:
                if not self._fallback:
                    raise
        with in_pytorch():
            return self.__wrapped__(*args, **kwargs)

    def _run(self, graph: ModuleGraph, flat: trees.Flat) -> Any:
        pairs = zip(graph.arguments, flat.leaves, strict=True)
        feed = {each.name: as_tensor(leaf) for each, leaf in pairs if each.value is None}
        on_gpu = (each.device for each in (*feed.values(), *self._first_weight) if each.is_cuda)
        home = next(on_gpu, CPU)
        if wants_gradients(flat):
            raise UnprovenCallError(
                f'the module "{self.record.title}" is given a tensor that requires gradients, and '
                "an engine gives none.",
                "Call it under `torch.no_grad()`, or give `fallback=True` to trtforge.apply.",
            )
        if home is not CPU and torch.cuda.is_current_stream_capturing():
            raise UnprovenCallError(
                f'the module "{self.record.title}" is called while a CUDA graph is captured.',
                "Its engine is a CUDA graph already. Call it outside the capture.",
            )
        if self._difference:
            self._check_module()
        outputs = self._engines[name := graph.name or ""](feed, graph.outputs)
        self._check_module()  # This takes a while for a large module, and the GPU works meanwhile.
        self.runs.add(name)
        named = zip(graph.outputs, outputs, strict=True)
        placed = (tensor.to(CPU if key in graph.on_host else home) for key, tensor in named)
        return trees.rebuild(graph.result, placed)

    def _checked(self, graph: ModuleGraph, flat: trees.Flat, result: Any) -> Any:
        """Return an engine's result, or PyTorch's if they were due to be compared and differ."""
        tensors = [id(leaf) for leaf in flat.leaves if isinstance(leaf, torch.Tensor)]
        form = tuple(map(tensors.index, tensors))  # Code can tell that two arguments are one.
        if not ((check := self.checks.get(graph.name or "")) and check.is_due(form)):
            return result
        title, arguments = self.record.title, trees.rebuild(flat.structure, iter(flat.leaves))
        try:
            with in_pytorch(), torch.no_grad():  # On a copy, so that the module stays as it is.
                own = trees.call_with(getattr(twin(self.module), self.method), arguments)
        except Exception as error:
            log.warning(f'The engine of "{title}" was not compared with PyTorch: {brief(error)}')
            check.settle(form)
            return result
        if check.agree(trees.flatten(result).leaves, trees.flatten(own).leaves):
            check.settle(form)
            return result
        differs = f'the module "{title}" gives other outputs than its engine'
        if (misses := check.miss(form)) >= MOST_MISSES and not self._fallback:
            raise UnprovenCallError(
                f"{differs}, so its code or a setting is not what the engine was built from.",
                REBUILD,
            )
        if misses <= MOST_MISSES:
            log.warning(f"This call ran in PyTorch, since {differs}.")
        return own

    def _flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> trees.Flat:
        try:
            return trees.flatten(self._bind(args, kwargs), numbers=True)
        except trees.OpaqueError as error:
            raise self._unproven(f"was given an argument that no engine takes: {error}") from None

    def _graph_for(self, flat: trees.Flat) -> ModuleGraph:
        misfits = []
        for graph in (each for each in self.record.graphs if each.structure == flat.structure):
            if not (misfit := _misfit(graph, flat)):
                return graph
            misfits.append(misfit)
        if misfits:
            raise self._unproven(f"was called outside what was recorded: {'; or '.join(misfits)}")
        recorded = " or ".join(dict.fromkeys(_described(g.structure) for g in self.record.graphs))
        raise self._unproven(
            f"was called with {_described(flat.structure)}, and was recorded with {recorded}"
        )

    def _check_module(self) -> None:
        """An engine has its module's weights and attributes built in."""
        if self._state.has_changed():
            state, self._difference = State(self.module), self._find_difference()
            self._state = state
            for check in self.checks.values():
                check.repeat()
        if self._difference:
            raise UnprovenCallError(
                f'the module "{self.record.title}" is not as its engine was built: it has other '
                f"{self._difference}.",
                REBUILD,
            )

    def _find_difference(self) -> str:
        if (marks := weight_marks(self.module)) != self._parameters:
            if weight_checksums(self.module) != self._weights:
                return "weights"
            self._parameters = marks
        if (found := settings_checksums(self.module)) in self.record.settings:
            return ""
        paths = {path for path, _ in found.items() ^ self.record.settings[0].items()}
        named = sorted(path or self.record.title for path in paths)
        return f"buffers, attributes or hooks in {listed(named, 4)}"

    def _unproven(self, what: str) -> UnprovenCallError:
        return UnprovenCallError(f'the module "{self.record.title}" {what}.', WAY_OUT)


def _misfit(graph: ModuleGraph, flat: trees.Flat) -> str | None:
    for each, leaf, path in zip(graph.arguments, flat.leaves, flat.paths, strict=True):
        if each.value is not None and leaf != each.value:
            return f'"{path}" is {leaf}, and was always {each.value}'
        shape = getattr(leaf, "shape", ())
        bounds = list(zip(each.min_shape, each.max_shape, strict=True))
        if not all(low <= size <= high for size, (low, high) in zip(shape, bounds, strict=True)):
            sizes = ", ".join(str(low) if low == high else f"{low}..{high}" for low, high in bounds)
            return f'"{path}" has shape {list(shape)}, and its engine takes [{sizes}]'
    for group in graph.equal_axes:
        if len({flat.leaves[position].shape[axis] for position, axis in group}) > 1:
            axes = (f'axis {axis} of "{flat.paths[position]}"' for position, axis in group)
            return f"{' and '.join(axes)} differ in size, and were always equal"
    return None


def _described(structure: Any) -> str:
    form, *details = structure
    if form == "tensor":
        return f"{details[0]} tensor of rank {details[1]}"
    if form == "sequence":
        return f"[{', '.join(map(_described, details[1]))}]"
    if form == "object":
        fields = (f"{key}={_described(each)}" for key, each in (*details[1], *details[2]) if each)
        return f"({', '.join(fields)})"
    return repr(details[0]) if details else form
