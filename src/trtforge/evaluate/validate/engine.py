"""The part of validation that runs on the GPU."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from trtforge.compiler.build.engine import build_safely
from trtforge.compiler.graph import files
from trtforge.core.precisions import order_noise
from trtforge.core.records.hardware import Gpu
from trtforge.core.records.load_test import LoadTest
from trtforge.core.samples import SampleSet
from trtforge.core.tensors import Arrays
from trtforge.evaluate.gpu_work import expected_gpu, on_gpu
from trtforge.evaluate.validate.findings import Accuracy
from trtforge.evaluate.validate.seeded_check import make_self_check
from trtforge.evaluate.validate.ties import Batches, Witness
from trtforge.evaluate.validate.validator import Recording, Validator
from trtforge.evaluate.validate.witnesses import emulated_witness, exposing
from trtforge.runtime.backends.tensorrt import open_model
from trtforge.runtime.checks.load_test import SECONDS_PER_RUN, run_load_test
from trtforge.runtime.checks.self_check import SelfCheck
from trtforge.runtime.gpu import cuda
from trtforge.runtime.gpu.lock import HANG_S, Use, gpu_lock
from trtforge.runtime.manifest import ENGINE, Manifest
from trtforge.runtime.program import Program
from trtforge.runtime.tensorrt.plan import Plan
from trtforge.runtime.tensorrt.runner import Runner


@dataclass
class EngineFindings:
    """What running an engine showed."""

    gpu: str
    """The name of the GPU that ran it."""
    accuracy: Accuracy = field(default_factory=Accuracy)
    load_test: LoadTest | None = None
    """None where the engine was inconsistent even on a quiet GPU."""
    self_check: SelfCheck | None = None


def validate_engine(
    validator: Validator, engine: Path, gpu: Gpu, runs: int, graph: Path
) -> EngineFindings:
    """Every check of the engine in a folder, with at least `runs` runs under load.

    `graph` is the file that it was built from.
    """
    manifest = Manifest.load(engine)
    target, witness = manifest.settings.target, engine_witness(graph, manifest, validator.libraries)
    with tempfile.TemporaryDirectory() as scratch:
        recording, found = on_gpu(target, run_engine, validator, engine, gpu, runs, Path(scratch))
        found.accuracy = validator.judge_recording(recording, witness)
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


def engine_witness(graph: Path, manifest: Manifest, libraries: Sequence[str] = ()) -> Witness:
    """Return the witness of the engine that was built from a file.

    The engine that ships gets no further output, so a copy of it is built once it has failed.
    Emulation stands in for the engines of a split model.
    """
    if manifest.interface.parts:
        return emulated_witness(lambda: files.load(graph), manifest.tf32, libraries)

    def witness(names: Sequence[str], inputs: Batches) -> Iterator[Arrays]:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            file = files.save(exposing(files.load(graph), names), folder)
            build_safely(file, manifest.shapes, manifest.settings, manifest.tf32, folder / ENGINE)
            on_gpu(manifest.settings.target, _record, folder, manifest, names, inputs)
            yield from (batch.arrays for batch in SampleSet(folder))

    return witness


def _record(folder: Path, manifest: Manifest, names: Sequence[str], inputs: Batches) -> None:
    target, serialized = manifest.settings.target, (folder / ENGINE).read_bytes()
    with gpu_lock(cuda.bus_id(), Use.RUN, seconds=HANG_S + len(inputs.samples)):
        plugins, cache_name = map(Path, target.plugins), manifest.kernel_cache_name(ENGINE)
        runner = Runner(Plan(serialized, target.runtime, manifest.tf32, plugins, cache_name))
        runs = ((batch, runner.run(inputs.interface.typed(batch.arrays))) for batch in inputs)
        SampleSet(folder).write(
            batch.holding({name: found[name] for name in names}) for batch, found in runs
        )


def _under_load(validator: Validator, loaded: Program, runs: int) -> LoadTest:
    calls = []
    for skipped in range(2):
        loaded.run(validator.first_feed(skipped))
        calls.append(loaded.driver.last_calls())
    noise = order_noise(validator.tolerance.default.relative_error)
    return run_load_test(calls[0], calls[1], noise, runs)
