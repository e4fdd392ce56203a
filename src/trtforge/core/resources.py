"""How many cores and how much memory this process may use."""

import math
import os
from contextlib import suppress
from pathlib import Path

import psutil

CORES = "TRTFORGE_CORES"
JOBS = "TRTFORGE_JOBS"
"""The cores of the whole run on this machine, for a stage that runs a project of its own."""
# Dask reads these too, but importing it would add a second to every run.
CGROUP = Path("/sys/fs/cgroup")
CPU_LIMITS = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))
MEMORY_LIMITS = ("memory.max", "memory.high", "memory/memory.limit_in_bytes")


def cores() -> int:
    """Those that `trtforge run` gave this stage, or else all."""
    return int(os.environ.get(CORES) or all_cores())


def all_cores() -> int:
    """Those of the machine, within a container's limit."""
    counts = [len(os.sched_getaffinity(0))]
    for files in CPU_LIMITS:
        counts += [math.ceil(quota / period) for quota, period in _limits(*files)]
    return min(counts)


def free_memory() -> int:
    """In bytes, within a container's limit."""
    limits = [limit for file in MEMORY_LIMITS for (limit,) in _limits(file)]
    return min([psutil.virtual_memory().available, *limits])


def _limits(*files: str) -> list[list[int]]:
    """The numbers in these files, for this process's cgroup and the root, if they set a limit."""
    own, found = "", []
    with suppress(OSError):
        own = Path("/proc/self/cgroup").read_text().strip().rpartition(":")[2].lstrip("/")
    for folder in {CGROUP, CGROUP / own}:
        with suppress(OSError, ValueError):  # No limit is written as "max" or as -1.
            numbers = [int(word) for file in files for word in (folder / file).read_text().split()]
            if min(numbers) > 0:
                found.append(numbers)
    return found
