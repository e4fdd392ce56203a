"""What this machine has, and whether its TensorRT will run on its GPU."""

import os
import platform
import re
from pathlib import Path

from trtforge.core import cache
from trtforge.core.errors import NoRuntimeError, TrtforgeError, UnsupportedError
from trtforge.core.isolation import CrashError, isolated
from trtforge.core.logs import log
from trtforge.core.records.hardware import TURING, Gpu, Machine, Runtime, Target
from trtforge.runtime.gpu import cuda
from trtforge.runtime.tensorrt import library


def find_machine(wanted_runtime: str = "auto") -> Machine:
    """Return this machine's GPU and runtime.

    With `auto`, a classic TensorRT that cannot use the GPU gives way to TensorRT-RTX.
    """
    try:
        gpu = cuda.find_gpu()
    except cuda.NoGpuError as error:
        chosen = library.choose(wanted_runtime, has_gpu=False)
        return Machine(cpu=cpu(), runtime=chosen, gpu=None, no_gpu_reason=str(error))
    machine = Machine(cpu=cpu(), runtime=library.choose(wanted_runtime, has_gpu=True), gpu=gpu)
    if not (refusal := _refusal(machine, gpu)):
        return machine
    if machine.runtime.name == "tensorrt":  # With no GPU it cannot even build.
        if wanted_runtime != "auto" or not library.installed("tensorrt-rtx"):
            raise TrtforgeError(refusal)
        log.warning(f"{refusal}\nTensorRT-RTX is used instead.")
        return find_machine("tensorrt-rtx")
    return machine.model_copy(update={"gpu": None, "no_gpu_reason": refusal, "gpu_refused": True})


def cpu() -> str:
    """Return the processor's name, and how many of its cores this process may use."""
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{named[1] if named else platform.machine()}, {len(os.sched_getaffinity(0))} cores"


def advice(gpu: Gpu, refusing: Runtime) -> str:
    """Return what to install so that this GPU runs engines."""
    if gpu.capability < TURING:
        return "Neither TensorRT runtime supports a card older than Turing (7.5)."
    if gpu.cuda_major < 13:
        return f"Its driver supports only {gpu.driver}. Install NVIDIA driver 580 or later."
    if refusing.name == "tensorrt":
        return "Install a TensorRT release whose support matrix lists it."
    classic = f"Install classic TensorRT ({library.INSTALL['tensorrt']})"
    if gpu.compute_capability == "9.0":
        return (
            f"{classic}, or the last release that runs there: pip install 'tensorrt-rtx==1.6.1.*'"
        )
    return f"{classic}."


def _refusal(machine: Machine, gpu: Gpu) -> str | None:
    chosen = machine.runtime
    key = [gpu.model_dump(), str(chosen)]
    if cache.read("accepted", key):
        return None
    try:
        isolated("TensorRT", _run_tiny_engine, machine.target())
    except (UnsupportedError, NoRuntimeError, CrashError, cuda.CudaError) as error:
        return (
            f"{chosen} does not run on {gpu.name} (compute capability {gpu.compute_capability}). "
            f"{advice(gpu, chosen)}\nIt said: {error.cause or error.summary}"
        )
    cache.write("accepted", key, b"yes")
    return None


def _run_tiny_engine(target: Target) -> None:
    """Only the process that runs it imports the builder, which takes a second or two."""
    from trtforge.compiler.build.tiny_engine import run_tiny_engine

    run_tiny_engine(target)
