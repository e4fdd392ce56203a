"""The engines of a program's modules at one precision, with what their own validation found."""

from collections.abc import Iterator
from pathlib import Path

from trtforge.compiler.graph import files
from trtforge.core.records.call import CallProgram
from trtforge.evaluate.calls.records import GRAPH, ModuleResult
from trtforge.evaluate.validate.emulation import EmulatedBackend
from trtforge.evaluate.validate.verdict import Validation
from trtforge.runtime.contexts import ContextPool
from trtforge.runtime.manifest import ENGINE, Manifest
from trtforge.serve.calls.engines import TorchEngine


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


def emulated_engine(folder: Path) -> TorchEngine:
    """Return a module's lowered graph on the CPU, behind the interface of its engine."""
    manifest, graph = Manifest.load(folder), files.load(folder / GRAPH / files.MODEL)
    program = EmulatedBackend(folder, manifest, graph).program()
    return TorchEngine(ContextPool(program, manifest.batch_range))
