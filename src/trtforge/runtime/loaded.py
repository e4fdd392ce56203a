"""A model's engines, loaded on the GPU."""

from dataclasses import dataclass
from pathlib import Path

from trtforge.core.errors import TrtforgeError
from trtforge.core.samples import Infer
from trtforge.core.tensors import Arrays
from trtforge.runtime.generation.generator import Generator
from trtforge.runtime.generation.on_gpu import DeviceSteps
from trtforge.runtime.gpu import cuda
from trtforge.runtime.manifest import ENGINE, Manifest
from trtforge.runtime.program import Program, Step, open_program
from trtforge.runtime.tensorrt import library
from trtforge.runtime.tensorrt.plan import Plan
from trtforge.runtime.tensorrt.runner import EngineCall, Runner


@dataclass
class Loaded:
    """A model on the GPU."""

    engines: dict[int, Runner]
    """By the number of each one's part."""
    program: Program | Generator | None = None
    """None where one engine is the whole model."""

    @property
    def runners(self) -> list[Runner]:
        """The engines, in the order in which they run."""
        return list(self.engines.values())

    def run(self, feed: Arrays, poison: int | None = None) -> Arrays:
        """One whole batch. `poison` is a byte to fill each engine's outputs with first."""
        return (self.program or self.engines[0]).run(feed, poison)

    def part(self, number: int | None) -> Infer:
        """What runs one engine of a split model or, for None, the whole model."""
        return self.run if number is None else self.engines[number].run

    def last_calls(self) -> list[EngineCall]:
        """The latest call of each engine that has run."""
        if isinstance(self.program, Generator) and isinstance(self.program.steps, DeviceSteps):
            return self.program.steps.last_calls()
        return [runner.last_call() for runner in self.runners if runner.is_bound]

    def keep_kernels(self) -> None:
        """Store what has been compiled, for the next load."""
        for runner in self.runners:
            runner.plan.keep_kernels()


def open_model(
    folder: Path, manifest: Manifest, cache_name: str = "", device: int = cuda.DEVICE
) -> Loaded:
    """Check a model's integrity and compatibility, then load every part."""
    first, built_with = manifest.read_engine(folder), manifest.settings.target.runtime
    manifest.check_runtime(library.installed(built_with.name))
    try:
        gpu = cuda.find_gpu(device)
    except cuda.NoGpuError as error:
        raise TrtforgeError(
            f"an engine needs an NVIDIA GPU, and {error}",
            '`trtforge doctor` shows what this machine can run. A bundle also runs on "cpu" as its '
            "device.",
        ) from None
    manifest.check_gpu(gpu)
    loaded, plugins, parts = Loaded({}), manifest.plugins(folder), manifest.interface.parts

    def open_engine(number: int) -> Step:
        file = manifest.engine_file(number)
        serialized = first if file == ENGINE else (folder / file).read_bytes()
        name = f"{cache_name} {file}" if cache_name else manifest.kernel_cache_name(file)
        ragged = bool(parts) and parts[number].ragged
        runner = Runner(Plan(serialized, built_with, manifest.tf32, plugins, name, device, ragged))
        loaded.engines[number] = runner
        return Step(runner.inputs, runner.run, runner.plan)

    if parts:
        loaded.program = open_program(folder, manifest, open_engine)
    else:
        open_engine(0)
    loaded.keep_kernels()
    return loaded
