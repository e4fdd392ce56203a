"""How many engines can be built and run at once."""

from pathlib import Path

from trtforge.core import resources
from trtforge.core.records.hardware import Gpu

WIDEST = 16
# What one holds, on the host and on the GPU: this much, and so many times the weights.
BASE_BYTES = 2**30
HOST_COPIES, GPU_COPIES = 10, 2


def builds_at_once(weights: Path, gpu: Gpu, cores: int) -> int:
    """As many as the cores and both memories allow, for a model with this file of weights."""
    size = weights.stat().st_size
    on_host = resources.free_memory() // (BASE_BYTES + HOST_COPIES * size)
    on_gpu = gpu.memory_mib * 2**20 // (BASE_BYTES + GPU_COPIES * size)
    return max(1, min(WIDEST, cores, on_host, on_gpu))
