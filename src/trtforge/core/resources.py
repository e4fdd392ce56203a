"""How many cores and how much memory this process may use."""

import os

import psutil

CORES = "TRTFORGE_CORES"
JOBS = "TRTFORGE_JOBS"
"""The cores of the whole run on this machine, for a stage that runs a project of its own."""


def cores() -> int:
    """Those that `trtforge run` gave this stage, or else all."""
    return int(os.environ.get(CORES) or all_cores())


def all_cores() -> int:
    """Those of the machine, within a container's limit."""
    from dask.system import CPU_COUNT

    return CPU_COUNT


def free_memory() -> int:
    """In bytes, within a container's limit."""
    from distributed.system import MEMORY_LIMIT

    return min(MEMORY_LIMIT, psutil.virtual_memory().available)
