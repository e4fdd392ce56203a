"""Build and run graphs that are not a cell's, each in a process of its own."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from onnx import ModelProto

from trtforge.compiler.build.engine import build
from trtforge.compiler.graph import files
from trtforge.core.isolation import Isolated, isolated
from trtforge.core.records.hardware import BuildSettings
from trtforge.evaluate.gpu_work import FAULTS
from trtforge.evaluate.search.bisect import Piece
from trtforge.evaluate.validate.findings import Accuracy
from trtforge.evaluate.validate.validator import Validator
from trtforge.runtime.gpu import cuda
from trtforge.runtime.gpu.lock import Use, gpu_lock
from trtforge.runtime.tensorrt.plan import Plan
from trtforge.runtime.tensorrt.profiles import Shapes, shapes_for
from trtforge.runtime.tensorrt.runner import Runner


def piece_errors(
    pieces: Sequence[Piece],
    settings: BuildSettings,
    tf32: bool,
    seconds: float | None = None,
    cache_name: str = "",
) -> list[float | None]:
    """How far the engine of each piece is from its emulation, with all built at once.

    One that TensorRT refuses, crashes on or hangs on has None. `cache_name` is that of the whole
    engine's compiled kernels, most of which its pieces share.
    """
    errors: list[float | None] = []
    with ExitStack() as running:
        calls = []
        for piece in pieces:
            job = _piece_error, piece, settings, tf32, cache_name
            calls.append(Isolated("TensorRT", *job, seconds=seconds))
            running.callback(calls[-1].stop)
        for call in calls:
            try:
                errors.append(call.result())
            except FAULTS:
                errors.append(None)
    return errors


def judge(model: ModelProto, validator: Validator, settings: BuildSettings) -> Accuracy:
    """An engine's accuracy, by every check of validation."""
    sizes = validator.interface.batch_range(settings.batch_range, validator.batch)
    shapes = shapes_for(validator.interface, *sizes)
    return isolated("TensorRT", _judge, model, shapes, settings, validator)


def _piece_error(piece: Piece, settings: BuildSettings, tf32: bool, cache_name: str) -> float:
    shapes = {name: (array.shape,) * 3 for name, array in piece.feed.items()}
    with gpu_lock(cuda.bus_id(), Use.RUN, seconds=settings.timeout_s):
        runner = _runner(piece.model, shapes, settings, tf32, cache_name)
        return piece.error(runner.run(piece.feed, poison=0xFF))


def _judge(
    model: ModelProto, shapes: Shapes, settings: BuildSettings, validator: Validator
) -> Accuracy:
    with gpu_lock(cuda.bus_id(), Use.RUN, seconds=settings.timeout_s):
        return validator.judge_engine(_runner(model, shapes, settings, True).run)


def _runner(
    model: ModelProto, shapes: Shapes, settings: BuildSettings, tf32: bool, cache_name: str = ""
) -> Runner:
    with tempfile.TemporaryDirectory() as scratch:
        serialized = build(files.save(model, Path(scratch)), shapes, settings, tf32)
    plugins = map(Path, settings.target.plugins)
    return Runner(Plan(serialized, settings.target.runtime, tf32, plugins, cache_name))
