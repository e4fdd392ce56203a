"""CUDA C++ kernels, compiled by NVRTC for the GPU at hand."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path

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
                name: int(cuda.check(driver.cuModuleGetFunction(module, name.encode())))
                for name in names
            }

    def launch(
        self,
        name: str,
        stream: cuda.Stream,
        threads: int,
        rows: int,
        *arguments: int,
        block: int = THREADS,
    ) -> None:
        """Queue at least so many threads along x, for each of `rows` along y."""
        stream.launch_kernel(self._functions[name], (-(-threads // block), rows), block, arguments)


def read_source(*names: str) -> str:
    """The `.cu` files of this folder with these names, joined in order."""
    return "".join(Path(__file__).with_name(f"{name}.cu").read_text("utf-8") for name in names)


@functools.cache
def load(names: tuple[str, ...], device: int) -> Kernels:
    """All the kernels of those files, loaded once in a process."""
    source = read_source(*names)
    return Kernels(source, re.findall(r"__global__ void (?:BLOCK\(\w+\) )?(\w+)", source), device)
