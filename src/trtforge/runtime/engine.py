"""`trtforge.Engine`: a built engine that takes any number of samples."""

import os
import re
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

import numpy as np

from trtforge.core.errors import TrtforgeError
from trtforge.core.records.call import MODULES, CallProgram
from trtforge.runtime.backends.onnxruntime import open_on_cpu
from trtforge.runtime.backends.tensorrt import open_model
from trtforge.runtime.checks import integrity
from trtforge.runtime.checks.first_load import check_first_load
from trtforge.runtime.contexts import ContextPool
from trtforge.runtime.gpu import cuda
from trtforge.runtime.gpu.pixels import is_on_gpu
from trtforge.runtime.manifest import ENGINE, Manifest
from trtforge.runtime.rows import check_feed, run_in_batches

Device = int | str


def find_model(path: str | os.PathLike[str]) -> tuple[Path, Manifest]:
    """The folder of a bundle or an engine, once a bundle's checksums are seen to hold."""
    path = Path(path)
    folder = path if path.is_dir() else path.parent
    if not path.exists():
        raise TrtforgeError(f"{path} does not exist.", "reports/results.json lists the engines.")
    if (folder / CallProgram.FILE).exists():
        raise TrtforgeError(
            f"{folder} holds the engines of a PyTorch program, which needs its model to run.",
            f"Give both to trtforge.apply. Each folder in {folder / MODULES} is the bundle of one "
            "engine.",
        )
    if not (folder / Manifest.FILE).exists() or (path.is_file() and path.name != ENGINE):
        raise TrtforgeError(
            f"{path} is not a {ENGINE} with its {Manifest.FILE} beside it.",
            "Copy the engine's whole folder, and keep the names in it.",
        )
    integrity.check_bundle(folder)
    return folder, Manifest.load(folder)


def gpu_number(device: Device) -> int | None:
    """None for the CPU. A `torch.device` counts as its name."""
    if (name := str(device)) == "cpu":
        return None
    if not (found := re.fullmatch(r"cuda|(?:cuda:)?([0-9]+)", name)):
        raise TrtforgeError(
            f"there is no device {device!r}.", 'Give the number of a GPU, "cuda:N" or "cpu".'
        )
    return int(found[1] or cuda.DEVICE)


def open_contexts(folder: Path, manifest: Manifest, device: Device) -> ContextPool:
    """A model on a GPU or on the CPU. The calling thread keeps the GPU that it worked on."""
    if (number := gpu_number(device)) is None:
        return ContextPool(open_on_cpu(folder, manifest), manifest.batch_range)
    with ExitStack() as held:
        with suppress(cuda.NoGpuError):  # Opening says so, once it has checked the files.
            held.enter_context(cuda.Using(number))
        loaded = open_model(folder, manifest, device=number)
        check_first_load(folder, manifest, loaded)
        return ContextPool(loaded, manifest.batch_range)


class Engine:
    """A TensorRT engine that trtforge built. Calls from several threads run together."""

    def __init__(self, contexts: ContextPool, seed: int | None = 0) -> None:
        self._contexts: ContextPool | None = contexts
        self._interface, self._random = contexts.interface, np.random.default_rng(seed)
        self._given = list(self._interface.given)
        self._last: tuple[Any, int] = None, 0
        """The shapes of a feed that was seen to fit, and its number of samples."""

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, device: Device = 0, seed: int | None = 0
    ) -> Self:
        """Load a built model.

        Args:
            path: A bundle, a `model.engine` file, or the folder that holds one.
            device: The number of a GPU, or "cpu" for a bundle's fp32 graph in ONNX Runtime.
            seed: For a model that draws random numbers. With None, each load draws others.

        Raises:
            TrtforgeError: If the files are damaged, or cannot run rightly on this machine.
        """
        return cls(open_contexts(*find_model(path), device), seed)

    @property
    def input_names(self) -> list[str]:
        """The keys that `run` takes."""
        return list(self._given)

    @property
    def output_names(self) -> list[str]:
        """The keys that `run` returns."""
        return list(self._interface.outputs)

    def run(self, inputs: Mapping[str, Any] | Any) -> dict[str, Any]:
        """Run any number of samples.

        Args:
            inputs: Arrays by name, or the array of the model's only input.

        Returns:
            The outputs by name. NumPy arrays give NumPy arrays, and DLPack tensors on the GPU give
            DLPack tensors there.
        """
        interface, contexts, on_gpu = self._interface, self._contexts, False
        feed = dict(inputs) if isinstance(inputs, Mapping) else {self._given[0]: inputs}
        for name, value in feed.items():
            if type(value) is not np.ndarray and is_on_gpu(value):
                on_gpu = True
            else:
                feed[name] = np.asarray(value)
        if contexts is None:
            raise TrtforgeError("the engine is closed.", "Load it again.")
        interface = contexts.program.driver.narrowed(interface, feed)
        if on_gpu and not (contexts.is_one_engine and not interface.draws_noise):
            what = "this model" if contexts.device is None else "part of this model"
            raise TrtforgeError(f"{what} runs on the host.", "Give it NumPy arrays.")
        if len(self._given) < len(interface.inputs):
            feed = interface.with_noise(feed, self._random)
        shapes, (checked, rows) = [(n, tuple(a.shape)) for n, a in feed.items()], self._last
        if interface.frozen or shapes != checked:
            self._last = shapes, (rows := check_feed(feed, interface))
        if not on_gpu:
            return run_in_batches(contexts.run, feed, rows, interface, contexts.sizes, contexts.map)
        from trtforge.runtime.gpu.dlpack import run_on_device

        with contexts.runner({}) as runner:
            return run_on_device(runner, feed, rows, interface, contexts.sizes)

    def close(self) -> None:
        """Free the engine's GPU memory, as soon as no call is running."""
        if self._contexts:
            with self._contexts.on_device():
                self._contexts = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
