"""The engines of a program's modules at one precision, with what their own validation found."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from trtforge.compiler.graph import files
from trtforge.core.records.call import CallProgram
from trtforge.evaluate.calls.records import GRAPH, ModuleResult
from trtforge.evaluate.validate.emulation import EmulatedBackend
from trtforge.evaluate.validate.verdict import Validation
from trtforge.runtime.contexts import ContextPool
from trtforge.runtime.manifest import ENGINE, Manifest
from trtforge.serve.calls.engines import TorchEngine

MIXED = (
    "TensorRT-RTX cannot run engines with and without TF32 in one process, and those of the other "
    "kind take more of the time."
)


def module_results(program: CallProgram, folder: Path) -> Iterator[ModuleResult]:
    """Yield an entry for each graph in `folder`, and for each module that stays in PyTorch."""
    for each in sorted(program.modules, key=lambda each: -each.time_share):
        about = {"module": each.title, "calls": each.calls, "time_share": each.time_share}
        if each.reason:
            yield ModuleResult.model_validate(about | {"runs_on": "pytorch", "reason": each.reason})
        for name in (graph.name for graph in each.graphs if graph.name):
            found = Validation.load(folder / name)
            own = {
                "runs_on": "engine",
                "graph": name,
                "precision": found.manifest.built_precision,
                "status": found.status,
                "relative_error": found.accuracy and found.accuracy.relative_error,
                "engine_sha256": found.manifest.sha256.get(ENGINE),
                "engine_bytes": found.manifest.engine_bytes,
                "reason": found.reason,
                "notes": found.notes,
            }
            yield ModuleResult.model_validate(about | own)


def leave_in_pytorch(
    program: CallProgram, modules: Sequence[ModuleResult], exact: Collection[str]
) -> None:
    """Take away the graphs that have no engine, or whose engine cannot run beside the others.

    Nothing changes unless some graph has passed. `exact` names those that must not use TF32.
    """
    if not (passed := [each for each in modules if each.status == "passed"]):
        return
    kinds = ([m for m in passed if (m.graph in exact) == is_exact] for is_exact in (True, False))
    lesser = min(kinds, key=lambda kind: (bool(kind), sum(each.time_share for each in kind)))
    for each in lesser:
        each.status, each.reason = "unsupported", MIXED
    graphs = {graph.name: graph for each in program.modules for graph in each.graphs}
    for each in (each for each in modules if each.status == "unsupported"):
        graphs[each.graph].name = None
        each.runs_on, each.graph, each.precision, each.status = "pytorch", None, None, None
        each.relative_error, each.engine_sha256, each.engine_bytes = None, None, None
        each.notes = []


def emulated_engine(folder: Path) -> TorchEngine:
    """Return a module's lowered graph on the CPU, behind the interface of its engine."""
    manifest, graph = Manifest.load(folder), files.load(folder / GRAPH / files.MODEL)
    program = EmulatedBackend(folder, manifest, graph).program()
    return TorchEngine(ContextPool(program, manifest.batch_range))
