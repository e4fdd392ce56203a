"""`trtforge.Engine`: a built engine that takes any number of samples."""

import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from trtforge.engine import cuda, integrity, runtime
from trtforge.engine.manifest import ENGINE, Manifest
from trtforge.engine.plan import Plan
from trtforge.engine.program import Program, Step, open_program
from trtforge.engine.rows import check_feed, run_in_batches
from trtforge.engine.runner import Runner
from trtforge.errors import TrtforgeError
from trtforge.tensors import Arrays

DLPACK_CUDA = 2


@dataclass
class Loaded:
    """A model on the GPU."""

    runners: list[Runner]
    program: Program | None = None
    """None where one engine is the whole model."""

    def run(self, feed: Arrays, poison: int | None = None) -> Arrays:
        """One whole batch. `poison` is a byte to fill each engine's outputs with first."""
        return (self.program or self.runners[0]).run(feed, poison)

    def keep_kernels(self) -> None:
        """Store what has been compiled, for the next load."""
        for runner in self.runners:
            runner.plan.keep_kernels()


def open_model(folder: Path, manifest: Manifest, cache_name: str = "") -> Loaded:
    """Check a model's integrity and compatibility, then load every part."""
    first, built_with = manifest.read_engine(folder), manifest.settings.target.runtime
    manifest.check_runtime(runtime.installed(built_with.name))
    try:
        manifest.check_gpu(cuda.find_gpu())
    except cuda.NoGpuError as error:
        raise TrtforgeError(
            f"an engine needs an NVIDIA GPU, and {error}",
            "`trtforge doctor` shows what this machine can run.",
        ) from None
    loaded, plugins = Loaded([]), manifest.plugins(folder)
    cache_name = cache_name or f"{manifest.model} {manifest.precision} {manifest.shapes}"

    def open_engine(number: int) -> Step:
        file = manifest.engine_file(number)
        serialized = first if file == ENGINE else (folder / file).read_bytes()
        runner = Runner(
            Plan(serialized, built_with, manifest.tf32, plugins, f"{cache_name} {file}")
        )
        loaded.runners.append(runner)
        return Step(runner.inputs, runner.run)

    if manifest.interface.parts:
        loaded.program = open_program(folder, manifest, open_engine)
    else:
        open_engine(0)
    loaded.keep_kernels()
    return loaded


class Engine:
    """A TensorRT engine that trtforge built. Calls from several threads take turns."""

    def __init__(self, loaded: Loaded, manifest: Manifest, seed: int | None = 0) -> None:
        self._loaded: Loaded | None = loaded
        self._manifest, self._random = manifest, np.random.default_rng(seed)
        self._lock = threading.Lock()

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, seed: int | None = 0) -> Self:
        """Load a bundle, a `model.engine` file, or the folder that holds one.

        `seed` is for a model that draws random numbers. With None, each load draws others.
        """
        path = Path(path)
        folder = path if path.is_dir() else path.parent
        if not path.exists():
            raise TrtforgeError(
                f"{path} does not exist.", "reports/results.json lists the engines."
            )
        if not (folder / Manifest.FILE).exists() or (path.is_file() and path.name != ENGINE):
            raise TrtforgeError(
                f"{path} is not a {ENGINE} with its {Manifest.FILE} beside it.",
                "Copy the engine's whole folder, and keep the names in it.",
            )
        integrity.check_bundle(folder)
        manifest = Manifest.load(folder)
        return cls(open_model(folder, manifest), manifest, seed)

    @property
    def input_names(self) -> list[str]:
        """The keys that `run` takes."""
        return list(self._manifest.interface.given)

    @property
    def output_names(self) -> list[str]:
        """The keys that `run` returns."""
        return list(self._manifest.interface.outputs)

    def run(self, inputs: Mapping[str, Any] | Any) -> dict[str, Any]:
        """Outputs by name, from inputs by name or from the model's only input.

        NumPy arrays give NumPy arrays, and DLPack tensors on the GPU give DLPack tensors there.
        """
        interface = self._manifest.interface
        feed = dict(inputs) if isinstance(inputs, Mapping) else {self.input_names[0]: inputs}
        feed = {
            name: value if _on_gpu(value) else np.asarray(value) for name, value in feed.items()
        }
        if (on_gpu := any(map(_on_gpu, feed.values()))) and not interface.is_one_engine:
            raise TrtforgeError("part of this model runs on the host.", "Give it NumPy arrays.")
        with self._lock:
            rows = check_feed(feed := interface.with_noise(feed, self._random), interface)
            if self._loaded is None:
                raise TrtforgeError("the engine is closed.", "Load it again.")
            sizes = self._manifest.batch_range
            if on_gpu:
                from trtforge.engine.dlpack import run_on_device

                return run_on_device(self._loaded.runners[0], feed, rows, interface, sizes)
            return run_in_batches(self._loaded.run, feed, rows, interface, sizes)

    def close(self) -> None:
        """Free the engine's GPU memory."""
        with self._lock:
            self._loaded = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _on_gpu(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == DLPACK_CUDA
