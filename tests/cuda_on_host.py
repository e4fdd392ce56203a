"""Runs the kernels' own source on the host, under the code that launches them on a GPU."""

import ctypes
import functools
import subprocess
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from cuda.bindings import driver

from trtforge.runtime.gpu import cuda, kernels, pixels

HEADER = Path(__file__).with_suffix(".h")
OK = driver.CUresult.CUDA_SUCCESS
GUARD, UNSET = 64, 0xFF  # Unset bytes are NaN as floats, and -1 as integers.
on_host_and_gpu = pytest.mark.parametrize(
    "device", ["host", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)


@functools.cache
def compiled(source):
    with tempfile.TemporaryDirectory() as folder:
        options = ["-O1", "-shared", "-fPIC", "-ffp-contract=off", "-include", HEADER, "-x", "c++"]
        subprocess.run(["g++", *options, "-"], input=source.encode(), cwd=folder, check=True)
        return ctypes.CDLL(f"{folder}/a.out")


class HostDriver:
    """The driver's calls for memory, copies and launches. Each is done at once."""

    def __init__(self):
        self.memory, self.functions, self._turn = {}, {}, threading.Lock()

    def __getattr__(self, name):
        return (lambda *_: (OK, 1)) if name.startswith("cu") else getattr(driver, name)

    def cuMemAlloc(self, size, *_):
        block = np.full(size + 2 * GUARD, UNSET, np.uint8)
        self.memory[block.ctypes.data + GUARD] = block
        return OK, block.ctypes.data + GUARD

    def cuMemFree(self, address, *_):
        self.memory.pop(address, None)

    cuMemHostAlloc = cuMemAllocAsync = cuMemAlloc
    cuMemFreeHost = cuMemFreeAsync = cuMemFree

    def cuMemcpyAsync(self, target, source, size, _):
        ctypes.memmove(target, source, size)
        return (OK,)

    def cuMemsetD8Async(self, target, byte, size, _):
        ctypes.memset(target, byte, size)
        return (OK,)

    def cuStreamEndCapture(self, _):
        return driver.CUresult.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, None

    def cuMemGetInfo(self):
        return OK, 2**32, 2**32

    def cuModuleLoadData(self, library):
        return OK, library

    def cuModuleGetFunction(self, library, name):
        address = ctypes.cast(getattr(library, name.decode()), ctypes.c_void_p).value
        self.functions[address] = library.launch_on_host
        library.launch_on_host.restype = ctypes.c_bool
        return OK, address

    def cuLaunchKernel(self, function, x, y, _z, threads, *others):
        assert min(x, y) > 0
        arguments = (ctypes.c_longlong * 16)(*others[-2][0])
        with self._turn:
            assert self.functions[function](ctypes.c_void_p(function), x, y, threads, arguments)
        for block in list(self.memory.values()):
            assert (block[:GUARD] & block[-GUARD:] == UNSET).all(), "A kernel wrote out of bounds."
        return (OK,)


def use_host(monkeypatch):
    """Until the patches are undone, GPU 0 is this process's own memory."""
    host = HostDriver()
    for module in (cuda, kernels):
        monkeypatch.setattr(module, "driver", host)
    monkeypatch.setattr(cuda, "_primary_context", lambda _: 1)
    monkeypatch.setattr(cuda, "_free", lambda _, free, handle: free(handle))
    monkeypatch.setattr(cuda, "find_gpu", lambda _=0: SimpleNamespace(compute_capability="host"))
    monkeypatch.setattr(kernels, "compile_for", lambda source, _: compiled(source))
    for module, name in ((kernels, "load"), (pixels, "intake")):
        monkeypatch.setattr(module, name, functools.cache(getattr(module, name).__wrapped__))
    return host


@pytest.fixture
def device(request, monkeypatch):
    """GPU 0, which is current. It is the host or a real one, as `on_host_and_gpu` says."""
    if request.param == "host":
        use_host(monkeypatch)
    with cuda.Using(0):
        yield 0
