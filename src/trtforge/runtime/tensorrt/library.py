"""Choosing and importing one of the two TensorRT runtimes, and hearing what it says."""

import ctypes
import functools
import importlib
import os
import re
import threading
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

from trtforge.core.errors import (
    FREE_UP,
    ExhaustedError,
    TrtforgeError,
    UnsupportedError,
    explained,
    is_exhaustion,
)
from trtforge.core.logs import log
from trtforge.core.records.hardware import Gpu, Runtime, RuntimeName

INSTALL = {
    "tensorrt": "pip install 'tensorrt>=10.12'",
    "tensorrt-rtx": "pip install 'tensorrt-rtx==1.6.1.*'",
}
OLDEST_CLASSIC = (10, 12)
# The first release of classic TensorRT that imports each of these.
CLASSIC_SINCE = {"Attention": (10, 14), "RMSNormalization": (10, 15), "RotaryEmbedding": (10, 15)}
DRIVERS = {12: 525, 13: 580}
TF32_OVERRIDE = "NVIDIA_TF32_OVERRIDE"
_committed: dict[str, str | None] = {}


def installed(name: RuntimeName) -> Runtime | None:
    """The version of a runtime that is here, if any is."""
    # NVIDIA ships each runtime under a plain name, and under one per CUDA release.
    version = _version(f"{name}-cu13") or _version(f"{name}-cu12") or _version(name)
    return Runtime(name=name, version=version) if version else None


def choose(wanted: str, has_gpu: bool) -> Runtime:
    """`auto` is classic TensorRT where it is installed and has the GPU it needs to build."""
    classic, rtx = installed("tensorrt"), installed("tensorrt-rtx")
    if wanted == "auto":
        wanted = "tensorrt" if classic and (has_gpu or not rtx) else "tensorrt-rtx"
    runtime = classic if wanted == "tensorrt" else rtx
    if runtime is None:
        raise TrtforgeError(f'the runtime "{wanted}" is not installed.', f"Run: {INSTALL[wanted]}")
    if runtime is classic:
        if runtime.release < OLDEST_CLASSIC:
            raise TrtforgeError(f"{runtime} is too old.", f"Run: {INSTALL[wanted]}")
        if not has_gpu:
            raise TrtforgeError(
                f"{runtime} needs a GPU to build, and this machine has none.",
                f"Set build.runtime to auto in params.yaml, and run: {INSTALL['tensorrt-rtx']}",
            )
    return runtime


def lacks(using: Runtime, operator: str) -> bool:
    """Whether this release is known to be too old for an ONNX operator."""
    return using.name == "tensorrt" and using.release < CLASSIC_SINCE.get(operator, (0, 0))


def is_slower_at_8_bits(using: Runtime, gpu: Gpu) -> bool:
    """Whether benchmarks/eight_bits.py has found no 8-bit kernel there as fast as fp16's."""
    is_hopper = gpu.capability == (9, 0)
    return is_hopper and using.name == "tensorrt-rtx" and using.release <= (1, 6)


def check_driver(using: Runtime, gpu: Gpu) -> None:
    """On a driver that is too old a runtime half starts, and then crashes the process."""
    built_for = next((n for n in (13, 12) if _version(f"{using.name}-cu{n}")), 0)
    if gpu.cuda_major < built_for:
        raise UnsupportedError(
            f"{using} is built for CUDA {built_for}, and the driver supports only {gpu.driver}.",
            f"Install NVIDIA driver {DRIVERS[built_for]} or later.",
        )


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def environment_for(using: Runtime, tf32: bool) -> dict[str, str]:
    """Variables that an engine needs, both as it is built and as it is loaded.

    TensorRT-RTX multiplies fp32 in TF32 even with the builder's flag cleared. It obeys this.
    """
    return {TF32_OVERRIDE: "0"} if using.name == "tensorrt-rtx" and not tf32 else {}


def commit_process(using: Runtime, tf32: bool) -> None:
    """Set this process up for fp32 engines, or for the others. It cannot serve both.

    TensorRT-RTX reads the variable at moments of its own choosing. Set for a while only, it
    lets some fp32 engines compile TF32 kernels, with no error. Classic engines are built with it
    unset, and refuse to run with it set.
    """
    wanted = environment_for(using, tf32).get(TF32_OVERRIDE)
    if using.name == "tensorrt-rtx" and _committed.setdefault(TF32_OVERRIDE, wanted) != wanted:
        raise TrtforgeError(
            "TensorRT-RTX cannot keep an engine's fp32 products exact in a process that has "
            "engines that use TF32.",
            "Load it in a process of its own, or use tf32.",
        )
    if os.environ.get(TF32_OVERRIDE) not in (None, wanted):
        raise TrtforgeError(f"{TF32_OVERRIDE} is set, and not as this engine needs.", "Unset it.")
    if wanted:
        os.environ[TF32_OVERRIDE] = wanted


def plain(message: str) -> str:
    """One of TensorRT's messages, without its source lines or its remark that there is no GPU."""
    message = re.sub(r"\[checkMacros\.cpp::catchCudaError.*cudaError (35|100)\b.*", "", message)
    return re.sub(r" In \w+ at /\S+?:\d+|\[\w+\.(cpp|h)::?[^]]*\] ?", "", message).strip()


class TensorRT:
    """An imported runtime: its module as `api`, and its one logger."""

    def __init__(self, name: RuntimeName) -> None:
        self.is_rtx = name == "tensorrt-rtx"
        with explained(f'cannot import the runtime "{name}".', f"Run: {INSTALL[name]}"):
            self.api: Any = importlib.import_module(name.replace("-", "_"))
        self.errors: list[str] = []
        self.warnings: list[str] = []
        self.turn = threading.RLock()
        """Held around calls that may compile or log. Replaying a CUDA graph needs no turn."""
        api, errors, warnings = self.api, self.errors, self.warnings

        class Logger(api.ILogger):  # type: ignore[name-defined]
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(api.ILogger.ERROR):
                    errors.append(" ".join(message.split()))
                elif int(severity) == int(api.ILogger.WARNING):
                    warnings[:] = [*warnings[-20:], " ".join(message.split())]

        self.logger, self._libraries = Logger(), dict[str, Any]()
        if not self.is_rtx:
            api.init_libnvinfer_plugins(self.logger, "")

    def load_plugins(self, libraries: Iterable[str | Path]) -> None:
        """Some register their plugins as they load, and some only when the registry asks."""
        way_out = "Build it against the TensorRT version that is installed."
        for given in libraries:
            if (library := str(Path(given).resolve())) in self._libraries:
                continue
            with explained(f"cannot load the plugin library {given}.", way_out):
                self._libraries[library] = loaded = ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
                if hasattr(loaded, "getCreators") or hasattr(loaded, "getPluginCreators"):
                    # This fails, harmlessly, for one that has done both.
                    self.api.get_plugin_registry().load_library(library)
                    self.errors.clear()

    def show_warnings(self) -> None:
        """Pass on what the runtime has warned of, such as an engine from another kind of GPU."""
        said, self.warnings[:] = dict.fromkeys(map(plain, self.warnings)), []
        for text in filter(None, said):
            log.warning(f"TensorRT: {text}")

    def failure(self, what: str) -> TrtforgeError:
        """An error that quotes the runtime: a result, unless memory ran out."""
        said, self.errors[:] = list(dict.fromkeys(self.errors)), []
        quote = " ".join(list(filter(None, map(plain, said)))[:2])[:600]
        if any(map(is_exhaustion, said)):
            return ExhaustedError(what, quote, FREE_UP, cause=quote)
        return UnsupportedError(what, quote, cause=quote)


@functools.cache
def load(name: RuntimeName) -> TensorRT:
    """Import a runtime, once."""
    return TensorRT(name)
