"""Data to calibration and evaluation samples."""

import functools
import tempfile
from pathlib import Path

from trtforge.batching import Input
from trtforge.config.data import Range
from trtforge.datasets.labels import read_classes
from trtforge.datasets.make import make_dataset
from trtforge.datasets.reader import Context
from trtforge.datasets.settings import DatasetSettings
from trtforge.generation.answering import add_answers
from trtforge.generation.graph import host_generator
from trtforge.generation.loop import FORCED
from trtforge.graph import edit, files
from trtforge.graph.normalize import normalized
from trtforge.graph.session import Session
from trtforge.graph.walk import declared_inputs
from trtforge.graph.widen import widened
from trtforge.logs import log
from trtforge.sources.exported import ExportInfo


def run(settings: DatasetSettings, *, export: Path, out: Path) -> None:
    """Write the sample sets, and what is known of them."""
    info = ExportInfo.load(export)
    ports = declared_inputs(files.load(export / files.MODEL, weights=False))
    if info.loop:
        del ports[FORCED]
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
    if info.loop:
        model = normalized(files.load(export / files.MODEL))[0]
        add_answers(host_generator(model, info.loop, settings.onnxruntime_ops), made, out)
    made.save(out)
    counts = (
        f"{made.evaluation_samples} samples to evaluate, {made.calibration_samples} to calibrate."
    )
    log.info("\n".join([counts, *made.notes]))
