"""An engine, or where no GPU can run it an emulation of its graph, against the reference."""

import functools
from pathlib import Path

from trtforge.config.settings import ValidateSettings
from trtforge.datasets.description import EVALUATION, PREPROCESSING
from trtforge.datasets.preprocessing import Preprocessing
from trtforge.engine import cuda
from trtforge.engine.engine import open_runner
from trtforge.engine.lock import gpu_lock
from trtforge.engine.manifest import Manifest
from trtforge.errors import UnsupportedError
from trtforge.graph import files
from trtforge.graph.session import GraphError, Session
from trtforge.isolation import CrashError, isolated
from trtforge.precision.emulate import emulator
from trtforge.samples import SampleSet
from trtforge.steps.records import CHOSEN, LoweredInfo, PreparedInfo
from trtforge.validate.findings import Accuracy
from trtforge.validate.reference import batch_reference
from trtforge.validate.thumbnails import add_thumbnails
from trtforge.validate.trial import Trial
from trtforge.validate.verdict import Validation, whose_fault


def open_trial(
    settings: ValidateSettings, batch: int, dataset: Path, prepared: Path, reference: Path
) -> Trial:
    interface = PreparedInfo.load(prepared).interface
    opener = functools.partial(batch_reference, prepared / files.MODEL, settings.onnxruntime_ops)
    return Trial(dataset, reference, interface, batch, settings.tolerance, settings.metric, opener)


def run(
    settings: ValidateSettings,
    batch: int,
    *,
    dataset: Path,
    prepared: Path,
    reference: Path,
    lowered: Path,
    engine: Path,
    out: Path,
) -> None:
    lowered = engine / CHOSEN if (engine / CHOSEN).exists() else lowered
    manifest, graph = Manifest.load(engine), LoweredInfo.load(lowered)
    trial = open_trial(settings, batch, dataset, prepared, reference)
    trial.interface = manifest.interface
    result = Validation(
        status="unsupported",
        reason=manifest.unsupported,
        manifest=manifest,
        shares=graph.shares,
        dataset=trial.info.dataset,
        model_notes=trial.info.notes,
        notes=graph.notes,
        attempts=graph.search.attempts if graph.search else [],
        source_sha256=trial.info.source_sha256,
    )

    for name, value in manifest.environment.items() if not manifest.unsupported else ():
        result.notes.append(
            f"To stay exact this engine needs a process of its own, with {name}={value}. "
            "trtforge.Engine sets that."
        )

    def emulate() -> Accuracy:
        model = files.load(lowered / files.MODEL)
        session: Session = emulator(model, manifest.tf32, settings.onnxruntime_ops)
        del model
        return trial.judge(lambda feed: session(trial.interface.typed(feed)))

    try:
        if manifest.unsupported:
            raise UnsupportedError(manifest.unsupported)
        manifest.read_engine(engine)
        accuracy = isolated("TensorRT", _judge_engine, trial, engine) if settings.gpu else emulate()
    except (UnsupportedError, GraphError, CrashError, cuda.CudaError) as error:
        result.reason = str(error)
    else:
        result.accuracy, result.validated_on = accuracy, "engine" if settings.gpu else "emulation"
        result.status = "failed" if accuracy.problems else "passed"
        result.reason = "\n".join(accuracy.problems) or None
        if settings.gpu and (accuracy.problems or settings.always_emulate):
            try:
                result.emulation = emulate()
            except GraphError as error:
                result.notes.append(f"The graph could not be emulated: {error}")
        if accuracy.problems and result.emulation:
            result.fault = whose_fault(accuracy, result.emulation)
        elif accuracy.problems and not settings.gpu:
            result.fault = "precision"
        _illustrate(accuracy, dataset)
    result.save(out)
    print(
        f"{result.status}{f' on {result.validated_on}' if result.validated_on else ''}.",
        result.reason or "",
    )


def _judge_engine(trial: Trial, engine: Path) -> Accuracy:
    with gpu_lock(cuda.bus_id(), exclusive=False):
        runner = open_runner(engine, Manifest.load(engine))
        accuracy = trial.judge_engine(runner.run)
    runner.plan.keep_kernels()
    return accuracy


def _illustrate(accuracy: Accuracy, dataset: Path) -> None:
    if (dataset / PREPROCESSING).exists():
        how = Preprocessing.load(dataset / PREPROCESSING)
        if how.kind == "image":
            add_thumbnails(accuracy.changed, SampleSet(dataset / EVALUATION), how.channels_last)
