"""The part of validation that runs on the GPU."""

from pathlib import Path

from trtforge.engine import cuda
from trtforge.engine.engine import open_model
from trtforge.engine.gpu_work import expected_gpu, on_gpu
from trtforge.engine.lock import HANG_S, Use, gpu_lock
from trtforge.engine.manifest import Manifest
from trtforge.engine.settings import Gpu
from trtforge.validate.validator import Recording, Validator


def record_engine(
    validator: Validator, engine: Path, gpu: Gpu, folder: Path
) -> tuple[Recording, str]:
    """An engine's outputs for every sample, and the name of the GPU that gave them."""
    target = Manifest.load(engine).settings.target
    return on_gpu(target, _record, validator, engine, gpu, folder)


def _record(validator: Validator, engine: Path, gpu: Gpu, folder: Path) -> tuple[Recording, str]:
    name, seconds = expected_gpu(gpu), HANG_S + len(validator.samples)
    # Held throughout, or a benchmark could start in between, with this engine still on the GPU.
    with gpu_lock(cuda.bus_id(), Use.LOAD, seconds=HANG_S):
        loaded = open_model(engine, Manifest.load(engine))
        with gpu_lock(cuda.bus_id(), Use.RUN, seconds=seconds):
            recording = validator.record_engine(loaded.run, folder)
        loaded.keep_kernels()
    return recording, name
