"""The part of validation that runs on the GPU."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from trtforge.core.precisions import order_noise
from trtforge.core.records.hardware import Gpu
from trtforge.core.records.load_test import LoadTest
from trtforge.evaluate.gpu_work import expected_gpu, on_gpu
from trtforge.evaluate.validate.findings import Accuracy
from trtforge.evaluate.validate.seeded_check import make_self_check
from trtforge.evaluate.validate.validator import Recording, Validator
from trtforge.runtime.backends.tensorrt import open_model
from trtforge.runtime.checks.load_test import SECONDS_PER_RUN, run_load_test
from trtforge.runtime.checks.self_check import SelfCheck
from trtforge.runtime.gpu import cuda
from trtforge.runtime.gpu.lock import HANG_S, Use, gpu_lock
from trtforge.runtime.manifest import Manifest
from trtforge.runtime.program import Program


@dataclass
class EngineFindings:
    """What running an engine showed."""

    gpu: str
    """The name of the GPU that ran it."""
    accuracy: Accuracy = field(default_factory=Accuracy)
    load_test: LoadTest | None = None
    """None where the engine was inconsistent even on a quiet GPU."""
    self_check: SelfCheck | None = None


def validate_engine(validator: Validator, engine: Path, gpu: Gpu, runs: int) -> EngineFindings:
    """Every check of the engine in a folder, with at least `runs` runs under load."""
    target = Manifest.load(engine).settings.target
    with tempfile.TemporaryDirectory() as scratch:
        recording, found = on_gpu(target, run_engine, validator, engine, gpu, runs, Path(scratch))
        found.accuracy = validator.judge_recording(recording)
    return found


def run_engine(
    validator: Validator, engine: Path, gpu: Gpu, runs: int, folder: Path
) -> tuple[Recording, EngineFindings]:
    """All that needs the GPU, in this process. The outputs are written to `folder`."""
    found, manifest = EngineFindings(expected_gpu(gpu)), Manifest.load(engine)
    engines = 1 + len(manifest.interface.graphs)
    seconds = HANG_S + len(validator.samples) + engines * runs * SECONDS_PER_RUN
    # Held throughout, or a benchmark could start in between, with this engine still on the GPU.
    with gpu_lock(cuda.bus_id(), Use.LOAD, seconds=HANG_S):
        loaded = open_model(engine, manifest)
        with gpu_lock(cuda.bus_id(), Use.RUN, seconds=seconds):
            recording = validator.record_engine(loaded.run, folder)
            if not recording.inconsistencies:
                found.load_test = _under_load(validator, loaded, runs)
                recording.inconsistencies += filter(None, [found.load_test.problem])
            if not recording.inconsistencies and validator.prepared:
                found.self_check = make_self_check(manifest, validator.prepared, loaded.part)
        loaded.keep_kernels()
    return recording, found


def _under_load(validator: Validator, loaded: Program, runs: int) -> LoadTest:
    calls = []
    for skipped in range(2):
        loaded.run(validator.first_feed(skipped))
        calls.append(loaded.driver.last_calls())
    noise = order_noise(validator.tolerance.default.relative_error)
    return run_load_test(calls[0], calls[1], noise, runs)
