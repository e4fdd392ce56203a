"""`trtforge.Engine`: a built engine that takes any number of samples."""

import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from trtforge.engine import cuda, integrity, runtime
from trtforge.engine.manifest import ENGINE, Manifest
from trtforge.engine.plan import Plan
from trtforge.engine.rows import check_feed, run_in_batches
from trtforge.engine.runner import Runner
from trtforge.errors import TrtforgeError

DLPACK_CUDA = 2


def open_runner(folder: Path, manifest: Manifest) -> Runner:
    """Check an engine's integrity and compatibility, then load it."""
    serialized = manifest.read_engine(folder)
    built_with = manifest.settings.target.runtime
    manifest.check_runtime(runtime.installed(built_with.name))
    try:
        manifest.check_gpu(cuda.find_gpu())
    except cuda.NoGpuError as error:
        raise TrtforgeError(
            f"an engine needs an NVIDIA GPU, and {error}",
            "`trtforge doctor` shows what this machine can run.",
        ) from None
    cache_name = f"{manifest.model} {manifest.precision} {manifest.shapes}"
    runner = Runner(
        Plan(serialized, built_with, manifest.tf32, manifest.plugins(folder), cache_name)
    )
    runner.plan.keep_kernels()
    return runner


class Engine:
    """A TensorRT engine that trtforge built. Calls from several threads take turns."""

    def __init__(self, runner: Runner, manifest: Manifest) -> None:
        self._runner: Runner | None = runner
        self._manifest = manifest
        self._lock = threading.Lock()

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Load a bundle, a `model.engine` file, or the folder that holds one."""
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
        return cls(open_runner(folder, manifest), manifest)

    @property
    def input_names(self) -> list[str]:
        """The keys that `run` takes."""
        return list(self._manifest.interface.inputs)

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
        rows = check_feed(feed, interface)
        with self._lock:
            if self._runner is None:
                raise TrtforgeError("the engine is closed.", "Load it again.")
            if any(map(_on_gpu, feed.values())):
                from trtforge.engine.dlpack import run_on_device

                return run_on_device(
                    self._runner, feed, rows, interface, self._manifest.batch_range
                )
            return run_in_batches(
                self._runner.run, feed, rows, interface, self._manifest.batch_range
            )

    def close(self) -> None:
        """Free the engine's GPU memory."""
        with self._lock:
            self._runner = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _on_gpu(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == DLPACK_CUDA
