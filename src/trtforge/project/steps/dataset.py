"""Data to calibration and evaluation samples."""

import functools
import tempfile
from pathlib import Path

from trtforge.compiler.graph import edit, files
from trtforge.compiler.graph.normalize import normalized
from trtforge.compiler.graph.session import Session, host_program
from trtforge.compiler.graph.walk import declared_inputs
from trtforge.compiler.graph.widen import widened
from trtforge.core.batching import Input
from trtforge.core.config.data import Range
from trtforge.core.logs import log
from trtforge.ingest.datasets.labels import read_classes
from trtforge.ingest.datasets.make import make_dataset
from trtforge.ingest.datasets.reader import Context
from trtforge.ingest.datasets.settings import DatasetSettings
from trtforge.ingest.sources.exported import ExportInfo
from trtforge.runtime.drivers import make_driver


def run(settings: DatasetSettings, *, export: Path, out: Path) -> None:
    """Write the sample sets, and what is known of them."""
    info = ExportInfo.load(export)
    ports = declared_inputs(files.load(export / files.MODEL, weights=False))
    driver = make_driver(info.driver)
    for name in driver.validation_inputs:
        del ports[name]
    if driver.owns_shapes:
        longest = {key: Range.only(span.max) for key, span in settings.shapes.items()}
        info.default_ranges |= longest
        settings = settings.model_copy(update={"shapes": {}})
    noise = {}
    for name, kind in info.noise.items():
        shape = (1, int((ports[name].dims or ())[-1] or 0))
        sizes = dict.fromkeys(("min_shape", "shape", "max_shape"), shape)
        noise[name] = Input(dtype="float32", batch_axis=0, noise=kind, **sizes)

    @functools.cache
    def open_session() -> Session:
        model = widened(normalized(files.load(export / files.MODEL))[0])
        # Ranks stay: with none, ONNX Runtime infers that an input's Shape is empty.
        for value in model.graph.input:
            for dim in value.type.tensor_type.shape.dim:
                dim.Clear()
        edit.forget_shapes(model)
        return Session(model, settings.onnxruntime_ops)

    with tempfile.TemporaryDirectory() as scratch:
        context = Context(
            inputs={name: port for name, port in ports.items() if name not in info.noise},
            noise=noise,
            info=info,
            export=export,
            settings=settings,
            classes=read_classes(settings.classes) if settings.classes else info.classes,
            open_session=open_session,
            scratch=Path(scratch),
        )
        made = make_dataset(context, out)
    if driver.validation_inputs and (interface := driver.own_interface(made.inputs)):
        model = normalized(files.load(export / files.MODEL))[0]
        host_program(model, interface, settings.onnxruntime_ops).driver.complete_samples(made, out)
    made.save(out)
    counts = (
        f"{made.evaluation_samples} samples to evaluate, {made.calibration_samples} to calibrate."
    )
    log.info("\n".join([counts, *made.notes]))
