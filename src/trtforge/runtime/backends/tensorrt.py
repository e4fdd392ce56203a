"""A model's engines on the GPU."""

from dataclasses import dataclass
from pathlib import Path

from trtforge.core.batching import Part
from trtforge.core.errors import TrtforgeError
from trtforge.core.logs import log
from trtforge.runtime.backends.base import Graph
from trtforge.runtime.backends.built import BuiltBackend
from trtforge.runtime.gpu import cuda
from trtforge.runtime.gpu.interpreter import KernelProgram, PartKernels
from trtforge.runtime.manifest import ENGINE, REBUILD, Manifest, kernels_file
from trtforge.runtime.program import Program
from trtforge.runtime.tensorrt import library
from trtforge.runtime.tensorrt.plan import Plan
from trtforge.runtime.tensorrt.runner import Runner


@dataclass
class TensorRtBackend(BuiltBackend):
    """Loads each engine with one execution context."""

    first_engine: bytes
    """The content of `model.engine`, which was read to check it."""
    device: int

    def load(self, number: int, part: Part | None) -> Graph:
        """As `Backend` says."""
        graph = super().load(number, part)
        if part and part.has_kernels:
            stored = (self.folder / kernels_file(number)).read_bytes()
            program = KernelProgram.model_validate_json(stored)
            try:
                if program.version != KernelProgram.VERSION:
                    raise TrtforgeError("another release built it.", REBUILD)
                graph.kernels = PartKernels(program, self.device)
            except TrtforgeError as error:
                log.warning(f"Part of the model runs on the CPU, which is slower: {error}")
        return graph

    def load_engine(self, number: int, part: Part | None) -> Graph:
        """As `BuiltBackend` says."""
        manifest, file = self.manifest, self.manifest.engine_file(number)
        plan = Plan(
            self.first_engine if file == ENGINE else (self.folder / file).read_bytes(),
            manifest.settings.target.runtime,
            manifest.tf32,
            manifest.plugins(self.folder),
            manifest.kernel_cache_name(file),
            self.device,
            bool(part and part.ragged),
            manifest.sha256.get(file, ""),
        )
        runner = Runner(plan)
        return Graph(runner.inputs, runner.run, runner)


def open_model(folder: Path, manifest: Manifest, device: int = cuda.DEVICE) -> Program:
    """Check a model's integrity and compatibility, then load every part."""
    first = manifest.read_engine(folder)
    manifest.check_runtime(library.installed(manifest.settings.target.runtime.name))
    try:
        gpu = cuda.find_gpu(device)
    except cuda.NoGpuError as error:
        raise TrtforgeError(
            f"an engine needs an NVIDIA GPU, and {error}",
            "`trtforge doctor` shows what this machine can run. To serve a bundle with no GPU, "
            'give "cpu" as its device.',
        ) from None
    manifest.check_gpu(gpu)
    backend = TensorRtBackend(folder, manifest, first, device)
    program = Program(manifest.interface, backend)
    backend.first_engine = b""  # A ragged part keeps the backend, and needs no copy of the engine.
    program.keep_kernels()
    return program
