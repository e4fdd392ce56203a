"""Build and run a graph that is not a cell's, in a process of its own."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from onnx import ModelProto

from trtforge.engine import cuda
from trtforge.engine.build import build
from trtforge.engine.lock import Use, gpu_lock
from trtforge.engine.plan import Plan
from trtforge.engine.profiles import Shapes, shapes_for
from trtforge.engine.runner import Runner
from trtforge.engine.settings import BuildSettings
from trtforge.graph import files
from trtforge.isolation import isolated
from trtforge.tensors import Arrays
from trtforge.validate.findings import Accuracy
from trtforge.validate.validator import Validator


def run_once(
    model: ModelProto, feed: Arrays, settings: BuildSettings, tf32: bool = False
) -> Arrays:
    """An engine's outputs for one feed."""
    shapes = {name: (array.shape,) * 3 for name, array in feed.items()}
    return _with_engine(model, shapes, settings, tf32, _run, feed)


def judge(model: ModelProto, validator: Validator, settings: BuildSettings) -> Accuracy:
    """An engine's accuracy, by every check of validation."""
    sizes = validator.interface.batch_range(settings.batch_range, validator.batch)
    shapes = shapes_for(validator.interface, *sizes)
    return _with_engine(model, shapes, settings, True, _judge, validator)


def _with_engine(
    model: ModelProto,
    shapes: Shapes,
    settings: BuildSettings,
    tf32: bool,
    use: Callable[..., Any],
    item: Any,
) -> Any:
    with tempfile.TemporaryDirectory() as scratch:
        file = files.save(model, Path(scratch))
        return isolated("TensorRT", _build_and_use, file, shapes, settings, tf32, use, item)


def _build_and_use(
    file: Path,
    shapes: Shapes,
    settings: BuildSettings,
    tf32: bool,
    use: Callable[..., Any],
    item: Any,
) -> Any:
    with gpu_lock(cuda.bus_id(), Use.RUN, seconds=settings.timeout_s):
        return use(
            Runner(Plan(build(file, shapes, settings, tf32), settings.target.runtime, tf32)), item
        )


def _run(runner: Runner, feed: Arrays) -> Arrays:
    return runner.run(feed, poison=0xFF)


def _judge(runner: Runner, validator: Validator) -> Accuracy:
    return validator.judge_engine(runner.run)
