"""What this machine has, and whether its TensorRT will run on its GPU."""

import os
import platform
import re
from pathlib import Path

from trtforge import cache
from trtforge.engine import cuda, runtime
from trtforge.engine.settings import Gpu, Machine, Runtime
from trtforge.errors import UnsupportedError
from trtforge.isolation import CrashError, isolated


def find_machine(wanted_runtime: str = "auto") -> Machine:
    try:
        gpu, reason = cuda.find_gpu(), ""
    except cuda.NoGpuError as error:
        gpu, reason = None, str(error)
    chosen = runtime.choose(wanted_runtime, has_gpu=gpu is not None)
    if gpu and (refusal := _refusal(gpu, chosen)):
        return Machine(cpu=cpu(), runtime=chosen, gpu=None, no_gpu_reason=refusal, gpu_refused=True)
    return Machine(cpu=cpu(), runtime=chosen, gpu=gpu, no_gpu_reason=reason)


def cpu() -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{named[1] if named else platform.machine()}, {len(os.sched_getaffinity(0))} cores"


def advice(gpu: Gpu, refusing: Runtime) -> str:
    """What to install so that this GPU runs engines."""
    if int(gpu.driver.removeprefix("CUDA ").split(".")[0]) < 13:
        return f"Its driver supports only {gpu.driver}. Install NVIDIA driver 580 or later."
    if refusing.name == "tensorrt":
        return "Install a TensorRT release whose support matrix lists it."
    classic = f"Install classic TensorRT ({runtime.INSTALL['tensorrt']})"
    if gpu.compute_capability == "9.0":
        return (
            f"{classic}, or the last release that runs there: pip install 'tensorrt-rtx==1.6.1.*'"
        )
    return f"{classic}."


def _refusal(gpu: Gpu, chosen: Runtime) -> str | None:
    key = [gpu.model_dump(), str(chosen)]
    if cache.read("accepted", key):
        return None
    from trtforge.engine.tiny_engine import run_tiny_engine

    try:
        isolated("TensorRT", run_tiny_engine, chosen)
    except (UnsupportedError, CrashError, cuda.CudaError) as error:
        return (
            f"{chosen} does not run on {gpu.name} (compute capability {gpu.compute_capability}). "
            f"{advice(gpu, chosen)}\nIt said: {str(error).splitlines()[-1]}"
        )
    cache.write("accepted", key, b"yes")
    return None
