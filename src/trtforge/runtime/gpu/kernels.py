"""CUDA C++ kernels, compiled by NVRTC for the GPU at hand."""

import ctypes
from collections.abc import Sequence

from cuda.bindings import driver

from trtforge.core import cache
from trtforge.core.errors import explained
from trtforge.runtime.gpu import cuda

THREADS = 128


def compile_for(source: str, compute_capability: str) -> bytes:
    """Machine code, which any driver loads. Products and sums round apart, as on the host."""
    if cached := cache.read("cubin", key := [source, compute_capability]):
        return cached
    with explained("cannot compile a CUDA kernel.", "Run: pip install nvidia-cuda-nvrtc"):
        from cuda.core import Program, ProgramOptions

        options = ProgramOptions(arch=f"sm_{compute_capability.replace('.', '')}", fma=False)
        code = bytes(Program(source, "c++", options).compile("cubin").code)
    cache.write("cubin", key, code)
    return code


class Kernels:
    """The functions of one source. Every parameter of theirs is an address or a `long long`."""

    def __init__(self, source: str, names: Sequence[str], device: int) -> None:
        code = compile_for(source, cuda.find_gpu(device).compute_capability)
        with cuda.Using(device):
            module = cuda.check(driver.cuModuleLoadData(code))
            cuda.free_later(self, driver.cuModuleUnload, module)
            self._functions = {
                name: cuda.check(driver.cuModuleGetFunction(module, name.encode()))
                for name in names
            }

    def launch(
        self, name: str, stream: cuda.Stream, threads: int, rows: int, *arguments: int
    ) -> None:
        """Queue at least so many threads along x, for each of `rows` along y."""
        grid, types = (-(-threads // THREADS), rows, 1), (ctypes.c_longlong,) * len(arguments)
        function, block = self._functions[name], (THREADS, 1, 1)
        cuda.check(
            driver.cuLaunchKernel(function, *grid, *block, 0, stream.handle, (arguments, types), 0)
        )
