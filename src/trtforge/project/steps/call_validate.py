"""For a model with `call`: the whole program on its engines, against the original."""

import shutil
from contextlib import nullcontext
from pathlib import Path

from trtforge.core.config.limits import Tolerance
from trtforge.core.logs import log
from trtforge.core.precisions import calibrates
from trtforge.core.records.call import MODULES, CallProgram, CallSettings
from trtforge.core.records.hardware import Gpu
from trtforge.core.tracing.watch import watching
from trtforge.evaluate.calls.judge import CallJudge
from trtforge.evaluate.calls.modules import emulated_engine, leave_in_pytorch, module_results
from trtforge.evaluate.calls.records import GRAPH, CallValidation
from trtforge.evaluate.validate.findings import Accuracy
from trtforge.evaluate.validate.rebuilt import REBUILT, mark_as_unused
from trtforge.ingest.calls.program import UserProgram
from trtforge.runtime.gpu import cuda
from trtforge.runtime.gpu.lock import Use, gpu_lock
from trtforge.runtime.manifest import Manifest
from trtforge.serve.calls.apply import check_weights
from trtforge.serve.calls.engines import TorchEngine


class CallValidateSettings(CallSettings):
    """What the program's results have to meet."""

    tolerance: Tolerance
    metric: str | None
    gpu: Gpu | None


def run(
    settings: CallValidateSettings, precision: str, batch: int, *, prepared: Path, out: Path
) -> None:
    """Write the verdict and, for a cell that passes, the program that its bundle will hold."""
    program, engines = CallProgram.load(prepared), prepared / precision
    user = UserProgram(settings)
    check_weights(program, user.model, user.weights)
    result = CallValidation(
        status="unsupported",
        data=settings.data,
        items=len(user),
        held_out=user.calibration_items,
        program=program,
        modules=list(module_results(program, engines)),
    )
    passed = [each.graph for each in result.modules if each.graph and each.status == "passed"]
    exact = {name for name in passed if Manifest.load(engines / name).environment}
    leave_in_pytorch(result.program, result.modules, exact)
    if _modules_pass(result):
        skipped = result.held_out if calibrates(precision) else 0
        with gpu_lock(cuda.bus_id(), Use.RUN) if settings.gpu else nullcontext():
            # Loading reads trtforge's own cache, which is no input of the user's functions.
            loaded = {
                name: _load(engines / name, settings.gpu) for name in result.program.graph_owners
            }
            with watching():
                judge = CallJudge(
                    user, result.program, batch, settings.tolerance, settings.metric, skipped
                )
                _note(result, *judge.judge(loaded), settings.gpu)
    if result.status == "passed":
        _ship(result, engines, out / REBUILT)
    else:
        mark_as_unused(out / REBUILT)
    result.save(out)
    where = f" on {result.validated_on}" if result.validated_on else ""
    log.info(f"{result.status}{where}. {result.reason or ''}".strip())


def _modules_pass(result: CallValidation) -> bool:
    if bad := [each for each in result.modules if each.graph and each.status != "passed"]:
        result.status = "failed" if any(each.status == "failed" for each in bad) else "unsupported"
        result.reason = "\n".join(f'In the module "{each.module}": {each.reason}' for each in bad)
    return not bad


def _load(folder: Path, gpu: Gpu | None) -> TorchEngine:
    return TorchEngine.load(folder, "cuda") if gpu else emulated_engine(folder)


def _note(result: CallValidation, accuracy: Accuracy, used: list[str], gpu: Gpu | None) -> None:
    result.accuracy = accuracy
    result.validated_on, result.gpu = "engine" if gpu else "emulation", gpu.name if gpu else None
    result.status = "failed" if result.accuracy.problems else "passed"
    result.reason = "\n".join(result.accuracy.problems) or None
    if result.status == "passed":  # Another batch size may call a module in another way.
        result.modules = [each for each in result.modules if each.graph in (None, *used)]
        for module in result.program.modules:
            module.graphs = [graph for graph in module.graphs if graph.name in (None, *used)]


def _ship(result: CallValidation, engines: Path, out: Path) -> None:
    program = result.program
    program.engines = {m.graph: m.engine_sha256 or "" for m in result.modules if m.graph}
    for name in program.engines:
        (out / MODULES / name).mkdir(parents=True)
        for file in (each for each in (engines / name).iterdir() if each.name != GRAPH):
            shutil.copyfile(file, out / MODULES / name / file.name)
    program.save(out)
