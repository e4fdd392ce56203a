"""Choosing and importing one of the two TensorRT runtimes, and hearing what it says."""

import ctypes
import functools
import importlib
import os
import re
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

from trtforge.engine.settings import Runtime, RuntimeName
from trtforge.errors import (
    FREE_UP,
    ExhaustedError,
    TrtforgeError,
    UnsupportedError,
    explained,
    is_exhaustion,
)

INSTALL = {"tensorrt": "pip install 'tensorrt>=10.12'", "tensorrt-rtx": "pip install tensorrt-rtx"}
OLDEST_CLASSIC = (10, 12)
TF32_OVERRIDE = "NVIDIA_TF32_OVERRIDE"
_committed: dict[str, str | None] = {}


def installed(name: RuntimeName) -> Runtime | None:
    # NVIDIA ships each runtime under a plain name, and under one per CUDA release.
    for distribution in (f"{name}-cu13", f"{name}-cu12", name):
        try:
            return Runtime(name=name, version=metadata.version(distribution))
        except metadata.PackageNotFoundError:
            continue
    return None


def choose(wanted: str, has_gpu: bool) -> Runtime:
    """`auto` is classic TensorRT where it is installed and has the GPU it needs to build."""
    classic, rtx = installed("tensorrt"), installed("tensorrt-rtx")
    if wanted == "auto":
        wanted = "tensorrt" if classic and (has_gpu or not rtx) else "tensorrt-rtx"
    runtime = classic if wanted == "tensorrt" else rtx
    if runtime is None:
        raise TrtforgeError(f'the runtime "{wanted}" is not installed.', f"Run: {INSTALL[wanted]}")
    if runtime is classic:
        if tuple(map(int, runtime.version.split(".")[:2])) < OLDEST_CLASSIC:
            raise TrtforgeError(f"{runtime} is too old.", f"Run: {INSTALL[wanted]}")
        if not has_gpu:
            raise TrtforgeError(
                f"{runtime} needs a GPU to build, and this machine has none.",
                f"Set build.runtime to auto in params.yaml, and run: {INSTALL['tensorrt-rtx']}",
            )
    return runtime


def environment_for(using: Runtime, tf32: bool) -> dict[str, str]:
    """Variables that an engine needs, both as it is built and as it is loaded.

    TensorRT-RTX multiplies fp32 in TF32 even with the builder's flag cleared. It obeys this.
    """
    return {TF32_OVERRIDE: "0"} if using.name == "tensorrt-rtx" and not tf32 else {}


def commit_process(using: Runtime, tf32: bool) -> None:
    """Set this process up for fp32 engines, or for the others. It cannot serve both.

    TensorRT-RTX reads the variable at moments of its own choosing. Set for a while only, it
    lets some fp32 engines compile TF32 kernels, with no error.
    """
    if using.name != "tensorrt-rtx":
        return
    wanted = environment_for(using, tf32).get(TF32_OVERRIDE)
    if _committed.setdefault(TF32_OVERRIDE, wanted) != wanted:
        raise TrtforgeError(
            "TensorRT-RTX cannot keep an fp32 engine exact in a process that has engines of "
            "other precisions.",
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
        api, errors = self.api, self.errors

        class Logger(api.ILogger):  # type: ignore[name-defined]
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(api.ILogger.ERROR):
                    errors.append(" ".join(message.split()))

        self.logger = Logger()
        if not self.is_rtx:
            api.init_libnvinfer_plugins(self.logger, "")

    def load_plugins(self, libraries: Iterable[str | Path]) -> None:
        for library in libraries:
            way_out = "Build it against the TensorRT version that is installed."
            with explained(f"cannot load the plugin library {library}.", way_out):
                ctypes.CDLL(str(Path(library).resolve()), ctypes.RTLD_GLOBAL)

    def failure(self, what: str) -> TrtforgeError:
        """An error that quotes the runtime: a result, unless memory ran out."""
        said, self.errors[:] = list(dict.fromkeys(self.errors)), []
        quote = " ".join(list(filter(None, map(plain, said)))[:2])[:600]
        if any(map(is_exhaustion, said)):
            return ExhaustedError(what, quote, FREE_UP)
        return UnsupportedError(what, quote)


@functools.cache
def load(name: RuntimeName) -> TensorRT:
    return TensorRT(name)
