"""One method of a module to ONNX graphs, each checked against it on its recorded calls."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from onnx import ModelProto
from torch.utils.flop_counter import FlopCounterMode

from trtforge.compiler.graph.batch_axes import alike
from trtforge.compiler.graph.blockers import Named, blockers
from trtforge.compiler.graph.normalize import normalized
from trtforge.compiler.graph.ragged import trace_flow
from trtforge.compiler.graph.session import Session
from trtforge.compiler.graph.split import known_refusals
from trtforge.core.errors import ExhaustedError, TrtforgeError, explained
from trtforge.core.records.call import ModuleGraph
from trtforge.core.stored import sha256
from trtforge.ingest.calls.record import MOST_FORMS, Form, Kept, Observed
from trtforge.ingest.calls.sizes import graph_for, holds_at_every_size, open_axes, thinned
from trtforge.ingest.sources.export import quietly
from trtforge.ingest.sources.torch_onnx import SAME_AS_FRAMEWORK, Tensors, to_onnx, trace_options
from trtforge.serve.calls import trees
from trtforge.serve.calls.modules import find_modules, twin
from trtforge.serve.calls.replacement import as_tensor

MOST_CHECKED = 3  # Calls of one size on which an export is compared with PyTorch.
# Each call of a graph is run on the CPU, so a large one keeps only as many as fit in this many
# floating-point operations. The whole program is still judged on every call.
CHECKED_WORK, LEAST_CHECKED = 4e12, 2
SAMPLED_WORK, LEAST_SAMPLED = 2e13, 8


class UnfitError(TrtforgeError):
    """A method cannot be a graph. The message says why."""


class SizeBoundError(TrtforgeError):
    """One graph does not serve all of a method's calls, though one for each size may."""


@dataclass
class ExportedGraph:
    """A graph with the calls that it serves. It has no model if they never gave another result."""

    graph: ModuleGraph
    calls: list[Kept]
    model: ModelProto | None = None

    def feed(self, call: Kept) -> Tensors:
        """Return the graph's inputs for one call, with floats in fp32."""
        pairs = zip(self.graph.arguments, call.leaves(), strict=True)
        return {each.name: _widened(as_tensor(leaf)) for each, leaf in pairs if each.value is None}


def export_method(seen: Observed, method: str, opset: int) -> list[ExportedGraph]:
    """Return a graph for each form of the arguments, or else for each of a few sizes.

    Raises:
        UnfitError: Some recorded call cannot run on an engine.
    """
    try:
        with quietly(), torch.no_grad(), explained("it cannot be exported.", ""):
            return [each for f in seen.forms.values() for each in _graphs(seen, method, f, opset)]
    except (ExhaustedError, UnfitError):
        raise
    except TrtforgeError as error:
        cause = f" {error.cause[:200]}" if error.cause else ""
        if "GuardOnDataDependent" in cause:
            cause = " Its code branches on a tensor or a number, or takes a size from one."
        raise UnfitError(f"{error.summary[0].upper()}{error.summary[1:]}{cause}") from error


def _graphs(seen: Observed, method: str, form: Form, opset: int) -> Iterator[ExportedGraph]:
    try:
        whole = ExportedGraph(graph_for(form, list(form.sizes)), form.kept)
        yield _Export(seen.snapshot, method, form, whole).run(opset)
    except (ExhaustedError, UnfitError):
        raise
    except TrtforgeError:
        if not 1 < len(form.sizes) <= MOST_FORMS or max(form.sizes.values()) == 1:
            raise
        for sizes in form.sizes:
            own = ExportedGraph(
                graph_for(form, [sizes]), [k for k in form.kept if k.sizes == sizes]
            )
            yield _Export(seen.snapshot, method, form, own).run(opset)


def _widened(tensor: Any) -> Any:
    tensor = tensor.detach().cpu()
    return tensor.float() if tensor.is_floating_point() else tensor


def _in_fp32_on_cpu(module: Any) -> Any:
    """Return a twin, in which an attribute that names a GPU or a 16-bit type follows suit."""
    for each in find_modules(copied := twin(module, _widened)).values():
        for name, value in vars(each).items():
            if isinstance(value, str | torch.device) and re.fullmatch(r"cuda(:\d+)?", str(value)):
                vars(each)[name] = type(value)("cpu")
            elif value is torch.float16 or value is torch.bfloat16:
                vars(each)[name] = torch.float32
    return copied


@contextmanager
def _any_number_of_steps(module: Any) -> Iterator[None]:
    """Tracing unrolls a recurrent layer and so fixes its length, unless it is told otherwise."""
    if not any(isinstance(each, torch.nn.RNNBase) for each in module.modules()):
        yield
        return
    from torch.export import _patches

    with (
        _patches.register_lstm_while_loop_decomposition(),
        _patches.register_gru_while_loop_decomposition(),
    ):
        yield


class _FlatCall(torch.nn.Module):
    """Calls a method with tensors in and tensors out."""

    def __init__(self, snapshot: Any, method: str, graph: ModuleGraph) -> None:
        super().__init__()
        self.wrapped, self.method, self.graph = _in_fp32_on_cpu(snapshot), method, graph

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        given = iter(tensors)
        leaves = [next(given) if a.value is None else a.value for a in self.graph.arguments]
        return tuple(self.on(leaves)[1].leaves)

    def on(self, leaves: Sequence[Any]) -> tuple[trees.Arguments, trees.Flat]:
        arguments = trees.rebuild(self.graph.structure, iter(leaves))
        return arguments, trees.flatten(
            trees.call_with(getattr(self.wrapped, self.method), arguments)
        )


class _Export:
    def __init__(self, snapshot: Any, method: str, form: Form, exported: ExportedGraph) -> None:
        self.form, self.exported, self.graph = form, exported, exported.graph
        self.inputs = [each for each in self.graph.arguments if each.value is None]
        self.module = _FlatCall(snapshot, method, self.graph)
        # A second copy runs the calls in turn, so that state which the graph lacks shows.
        self.original = _FlatCall(self.module.wrapped, method, self.graph)

    def run(self, opset: int) -> ExportedGraph:
        calls = self._distinct_calls()
        if len(calls) < 2:
            return self.exported
        with FlopCounterMode(display=False) as counter:
            first = self._in_pytorch(calls[0])
        work = max(1, counter.get_total_flops())
        calls = thinned(calls, max(LEAST_CHECKED, int(CHECKED_WORK / work)))
        most = max(LEAST_SAMPLED, int(SAMPLED_WORK / work))
        self.exported.calls = thinned(self.exported.calls, most)
        # Tracing takes a size of 1 to be fixed, so the example is the call with the fewest.
        feed = self.exported.feed(min(calls, key=self._ones))
        axes = {a.name: {n: f"{a.name}_{n}" for n in open_axes(a)} for a in self.inputs}
        with explained("PyTorch cannot export it.", ""), _any_number_of_steps(self.module):
            traced = torch.export.export(self.module, **trace_options(self.module, feed, axes))
        if not holds_at_every_size(traced, self.inputs):
            raise SizeBoundError("its code branches on a size that varies between its calls.")
        weights = traced.graph_signature.inputs_to_parameters
        if not any(node.users for node in traced.graph.nodes if node.name in weights):
            raise UnfitError("It uses no weights.")
        with _any_number_of_steps(self.module):
            model = to_onnx(traced, feed, axes, opset, list(self.graph.outputs))
        if self._check(model, calls, first):
            _refuse_host_work(model)
            self.exported.model = model
        return self.exported

    def _ones(self, call: Kept) -> int:
        pairs = zip(self.graph.arguments, call.sizes, strict=True)
        return sum(shape[axis] == 1 for each, shape in pairs for axis in open_axes(each))

    def _distinct_calls(self) -> list[Kept]:
        by_size: dict[Any, dict[str, Kept]] = {}
        for call in self.exported.calls:
            if len(same_size := by_size.setdefault(call.shapes, {})) < MOST_CHECKED:
                data = (tensor.numpy().tobytes() for tensor in self.exported.feed(call).values())
                same_size.setdefault(sha256(b"".join(data)), call)
        return [call for same_size in by_size.values() for call in same_size.values()]

    def _in_pytorch(self, call: Kept) -> list[Any]:
        """Run one call, and refuse what a graph could not repeat."""
        stored = [_widened(x) if torch.is_tensor(x) else x for x in call.leaves()]
        leaves = [x.clone() if torch.is_tensor(x) else x for x in stored]
        generator = torch.get_rng_state()
        with explained("it does not run in fp32 on the CPU.", ""):
            before = trees.flatten(trees.rebuild(self.graph.structure, iter(leaves)), True)
            arguments, result = self.original.on(leaves)
            after = trees.flatten(arguments, numbers=True)
        if not torch.equal(generator, torch.get_rng_state()):
            raise UnfitError("It draws random numbers.")
        if before.structure != after.structure or not all(map(_same, stored, after.leaves)):
            raise UnfitError("It changes its arguments.")
        if not result.leaves:
            raise UnfitError("It returns no tensor.")
        types = list(_tensor_types(self.form.result))
        if self.graph.result not in (None, result.structure) or len(types) != len(result.leaves):
            raise SizeBoundError("what it returns changes in more than its tensors.")
        self.graph.result = result.structure
        self.graph.outputs = {f"output_{n}": kind for n, kind in enumerate(types)}
        self.graph.on_host = [f"output_{n}" for n in self.form.on_host]
        return result.leaves

    def _check(self, model: ModelProto, calls: Sequence[Kept], first: list[Any]) -> bool:
        """Return whether the outputs differ between calls, without which nothing is proven.

        `first` has PyTorch's outputs for the first call.
        """
        session, results = Session(model), set[str]()
        for call in calls:
            actual = session({n: x.numpy() for n, x in self.exported.feed(call).items()})
            expected = first if call is calls[0] else self._in_pytorch(call)
            for name, tensor in zip(self.graph.outputs, expected, strict=True):
                if not alike(actual[name], _widened(tensor).numpy(), SAME_AS_FRAMEWORK):
                    raise SizeBoundError("its export gives other outputs than PyTorch does.")
            results.add(sha256(b"".join(array.tobytes() for array in actual.values())))
        return len(results) > 1


def _same(before: Any, after: Any) -> bool:
    if not torch.is_tensor(before):
        return before == after
    return before.shape == after.shape and before.numpy().tobytes() == after.numpy().tobytes()


def _tensor_types(structure: Any) -> Iterator[str]:
    form, *details = structure
    if form == "tensor":
        yield details[0]
    elif form == "sequence":
        for each in details[1]:
            yield from _tensor_types(each)
    elif form == "object":
        for _, each in (*details[1], *details[2]):
            yield from _tensor_types(each) if each else ()


def _refuse_host_work(model: ModelProto) -> None:
    """PyTorch does such work better than a part on the host would."""
    plain = normalized(model)[0]
    if problem := next(iter(blockers(plain, Named())), None):
        raise UnfitError(problem)
    if trace_flow(plain).selectors:
        raise UnfitError("The data decides the size of a tensor in it.")
    if refused := known_refusals(plain):
        raise UnfitError(f'TensorRT cannot build its node "{min(refused)}".')
