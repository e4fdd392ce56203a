"""An engine, or where no GPU can run it an emulation of its graph, against the reference."""

import tempfile
from pathlib import Path

from trtforge.datasets.description import EVALUATION, PREPROCESSING
from trtforge.engine.manifest import Manifest
from trtforge.errors import GraphError, UnsupportedError
from trtforge.graph.records import PreparedInfo
from trtforge.logs import log
from trtforge.precision.records import CHOSEN, LoweredInfo, graph_folder
from trtforge.samples import SampleSet
from trtforge.validate.findings import Accuracy
from trtforge.validate.prepared import PreparedReference
from trtforge.validate.settings import ValidateSettings
from trtforge.validate.unmeasured import unmeasured
from trtforge.validate.validator import Validator
from trtforge.validate.verdict import Validation, whose_fault


def open_validator(
    settings: ValidateSettings, batch: int, dataset: Path, prepared: Path, reference: Path
) -> Validator:
    """The checks for one batch size, on the evaluation samples."""
    interface = PreparedInfo.load(prepared).interface
    graph = PreparedReference(prepared / "model.onnx", settings.onnxruntime_ops)
    return Validator(
        dataset,
        reference,
        interface,
        batch,
        settings.tolerance,
        settings.metric,
        graph,
        settings.calibrated,
    )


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
    searched: Path | None = None,
) -> None:
    """Write one cell's verdict. ONNX and CUDA are each imported only if it needs them."""
    lowered = graph_folder(searched, engine / CHOSEN, lowered)
    manifest, graph = Manifest.load(engine), LoweredInfo.load(lowered)
    guided = graph.repaired and not settings.calibrated
    settings = settings.model_copy(update={"calibrated": True} if guided else {})
    validator = open_validator(settings, batch, dataset, prepared, reference)
    validator.interface = graph.interface
    result = Validation(
        status="unsupported",
        reason=manifest.unsupported,
        manifest=manifest,
        shares=graph.shares,
        dataset=validator.info.dataset,
        model_notes=validator.info.notes,
        notes=graph.notes,
        trials=graph.search.trials if graph.search else [],
        source_sha256=validator.info.source_sha256,
    )
    if guided and (held_out := validator.info.dataset.held_out):
        result.notes.append(f"The {held_out} samples that guided the repair do not judge it.")
    for name, value in manifest.environment.items() if not manifest.unsupported else ():
        result.notes.append(
            f"To stay exact this engine needs a process of its own, with {name}={value}. "
            "trtforge.Engine sets that."
        )

    def emulated() -> Accuracy:
        from trtforge.validate.emulation import emulate

        return emulate(validator, lowered, engine, manifest, settings)

    try:
        if manifest.unsupported:
            raise UnsupportedError(manifest.unsupported)
        manifest.read_engine(engine)
        if settings.gpu:
            from trtforge.validate.engine import record_engine

            with tempfile.TemporaryDirectory() as scratch:
                recording, result.gpu = record_engine(
                    validator, engine, settings.gpu, Path(scratch)
                )
                accuracy = validator.judge_recording(recording)
        else:
            accuracy = emulated()
    except (UnsupportedError, GraphError) as error:
        result.reason = str(error)
    else:
        result.accuracy, result.validated_on = accuracy, "engine" if settings.gpu else "emulation"
        if settings.gpu and (accuracy.problems or settings.always_emulate):
            try:
                result.emulation = emulated()
            except GraphError as error:
                result.notes.append(f"The graph could not be emulated: {error}")
        if accuracy.problems and result.emulation:
            result.fault = whose_fault(accuracy, result.emulation)
        elif accuracy.problems and not settings.gpu:
            result.fault = "precision"
        about = (settings.asked, settings.metric, accuracy, validator.info, validator.by_batch)
        for fails, text in list(unmeasured(*about)):
            (accuracy.problems if fails else result.notes).append(text)
        result.status = "failed" if accuracy.problems else "passed"
        result.reason = "\n".join(accuracy.problems) or None
        _illustrate(accuracy, dataset)
        if settings.gpu and not accuracy.problems:
            from trtforge.validate.gpu_decoding import check_gpu_decoding

            result.gpu_decoding = check_gpu_decoding(validator, engine)
    result.save(out)
    how = f" on {result.validated_on}" if result.validated_on else ""
    log.info(f"{result.status}{how}. {result.reason or ''}".strip())


def _illustrate(accuracy: Accuracy, dataset: Path) -> None:
    if accuracy.changed and (dataset / PREPROCESSING).exists():
        from trtforge.validate.thumbnails import add_thumbnails

        add_thumbnails(accuracy.changed, SampleSet(dataset / EVALUATION), dataset / PREPROCESSING)
