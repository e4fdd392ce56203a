"""A serialized engine, loaded on the GPU."""

import json
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from trtforge.core import cache, tensors
from trtforge.core.errors import UnsupportedError
from trtforge.core.records.hardware import Runtime
from trtforge.runtime.gpu import cuda
from trtforge.runtime.tensorrt import library

# A first run at new shapes that takes this long has compiled kernels.
COMPILING_S = 0.2
# The store is written whole, so it waits until compiling has taken this many times as long.
COMPILING_FOR_A_WRITE = 10


class Plan:
    """Holds the weights. Any number of execution contexts can share one."""

    def __init__(
        self,
        serialized: bytes,
        using: Runtime,
        tf32: bool = True,
        plugins: Iterable[Path] = (),
        cache_name: str = "",
        device: int = cuda.DEVICE,
        ragged: bool = False,
        checksum: str = "",
    ) -> None:
        """`ragged` is for an engine whose sizes the data chooses, so that most calls are new.

        Compiled kernels are kept under `cache_name`, which engines with many of the same kernels
        share, and for this very engine under that name with its `checksum`.
        """
        self.ragged = ragged
        self.device, gpu = device, cuda.find_gpu(device)
        library.commit_process(using, tf32)
        library.check_driver(using, gpu)
        cuda.activate(device)
        self.tensorrt = library.load(using.name)
        self.tensorrt.load_plugins(plugins)
        api = self.tensorrt.api
        self.tensorrt.errors.clear()
        self._runtime = api.Runtime(self.tensorrt.logger)
        # One that failed to start is an object like any other, and only its log tells.
        if self.tensorrt.errors:
            raise self.tensorrt.failure(f"{using} does not start on {gpu.name}.")
        self.engine = self._runtime.deserialize_cuda_engine(serialized)
        if not self.engine:
            raise self.tensorrt.failure(f"{using} cannot load the engine on {gpu.name}.")
        self.inputs: dict[str, np.dtype] = {}
        self.outputs: dict[str, np.dtype] = {}
        self.unfused: dict[str, np.dtype] = {}
        """The outputs that nobody reads."""
        for name in map(self.engine.get_tensor_name, range(self.engine.num_io_tensors)):
            if self.engine.get_tensor_location(name) != api.TensorLocation.DEVICE:
                raise UnsupportedError(f'"{name}" is a shape tensor, which lives on the host.')
            is_input = self.engine.get_tensor_mode(name) == api.TensorIOMode.INPUT
            dtype = tensors.from_tensorrt(self.engine.get_tensor_dtype(name).name)
            outputs = self.unfused if name.startswith(tensors.UNFUSED) else self.outputs
            (self.inputs if is_input else outputs)[name] = dtype
        shared = [cache_name, str(using), gpu.model_dump()]
        self._cache_keys = ([*shared, checksum], shared) if cache_name else ()
        self._cached: bytes | None = None
        self._unkept_s = self._keeping_s = 0.0
        self._config = self._rtx_config(ragged) if self.tensorrt.is_rtx else None

    def new_context(self) -> Any:
        """An execution context, with its own memory for activations."""
        with self.tensorrt.turn:
            context = self.engine.create_execution_context(*filter(None, [self._config]))
            if context is None:
                raise self.tensorrt.failure(
                    "TensorRT cannot make an execution context for the engine."
                )
        self.tensorrt.show_warnings()
        return context

    def keep_kernels(self) -> None:
        """Store what TensorRT-RTX has compiled just in time, for the next load."""
        if self._config and self._cache_keys and (memory := self._kernels.serialize()) is not None:
            compiled = bytes(memory)
            if compiled != self._cached:
                for key in self._cache_keys:
                    cache.write("kernels", key, compiled)
                self._cached = compiled

    def note_first_run(self, seconds: float) -> None:
        """Store the kernels of shapes that were new, so that a later process need not compile."""
        self._unkept_s += seconds if seconds > COMPILING_S else 0
        if self._unkept_s > COMPILING_FOR_A_WRITE * self._keeping_s:
            started = time.perf_counter()
            self.keep_kernels()
            self._unkept_s, self._keeping_s = 0, time.perf_counter() - started

    def layers(self) -> list[dict[str, Any]]:
        """TensorRT's own description of each layer that is left after fusion."""
        inspector = self.engine.create_engine_inspector()
        text = inspector.get_engine_information(self.tensorrt.api.LayerInformationFormat.JSON)
        return json.loads(text)["Layers"] if text else []

    def _rtx_config(self, ragged: bool) -> Any:
        config = self.engine.create_runtime_config()
        # By default the kernels of a dynamic engine change in the background as it runs, so
        # what was validated and timed would not be what serves. Compiling for a size takes seconds.
        when = self.tensorrt.api.DynamicShapesKernelSpecializationStrategy
        config.dynamic_shapes_kernel_specialization_strategy = when.NONE if ragged else when.EAGER
        self._kernels = config.create_runtime_cache()
        if self._cache_keys:
            own, shared = self._cache_keys
            self._cached = cache.read("kernels", own)
            if stored := self._cached or cache.read("kernels", shared):
                self._kernels.deserialize(stored)
        config.set_runtime_cache(self._kernels)
        return config
