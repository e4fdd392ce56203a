"""Running an engine in a process of its own, and telling its faults from the GPU's."""

from collections.abc import Callable
from typing import Any, TypeVar

from trtforge.core.errors import NoRuntimeError, TrtforgeError, UnsupportedError
from trtforge.core.isolation import CrashError, HangError, isolated
from trtforge.core.records.hardware import Gpu, Target
from trtforge.runtime.gpu import cuda

T = TypeVar("T")
FAULTS = (UnsupportedError, CrashError, cuda.CudaError)


def on_gpu(target: Target, function: Callable[..., T], *args: Any) -> T:
    """A fault is the engine's, and so a result, only if it repeats on a GPU that works."""
    for _ in range(2):
        try:
            return isolated("TensorRT", function, *args)
        except FAULTS as error:
            fault = error
        if isinstance(fault, HangError):
            break
    from trtforge.compiler.build.tiny_engine import run_tiny_engine

    try:
        isolated("TensorRT", run_tiny_engine, target)
    except (*FAULTS, NoRuntimeError):
        raise TrtforgeError(
            f"the GPU runs no engine at present, not even a tiny one: {fault}",
            "Check it with nvidia-smi, and run again.",
        ) from None
    raise UnsupportedError(str(fault))


def expected_gpu(wanted: Gpu) -> str:
    """The name of the GPU that this process runs on, which must be the one in the stage's key."""
    if (found := cuda.find_gpu()).name != wanted.name:
        raise TrtforgeError(
            f"this stage is for {wanted.name}, and the GPU here is {found.name}.",
            "Run the whole pipeline, so that the probe sees this GPU.",
        )
    return found.name
