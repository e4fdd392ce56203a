"""What else bears on a timing, read through NVML while it runs: clocks, throttling, neighbours."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pynvml

from trtforge.evaluate.benchmark.statistics import Conditions

INTERVAL_S = 0.25
# NVML's bits for the causes that slow a busy GPU.
THROTTLES = {
    0x04: "its power cap",
    0x08: "a hardware slowdown",
    0x20: "heat",
    0x40: "heat",
    0x80: "the power brake",
}


@contextmanager
def watching(bus_id: str) -> Iterator[Conditions]:
    """What NVML cannot tell, as in many containers, stays unset."""
    seen, done = Conditions(), threading.Event()

    def watch() -> None:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            device = pynvml.nvmlDeviceGetHandleByPciBusId(bus_id)
            while not done.wait(INTERVAL_S):
                _sample(device, seen)

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield seen
    finally:
        done.set()
        thread.join()


def _sample(device: Any, seen: Conditions) -> None:
    def read(query: Callable[..., Any], *args: int) -> Any:
        with suppress(pynvml.NVMLError):
            return query(device, *args)

    if clock := read(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM):
        low, high = seen.clock_mhz or (clock, clock)
        seen.clock_mhz = min(low, clock), max(high, clock)
    reasons = read(pynvml.nvmlDeviceGetCurrentClocksEventReasons) or 0
    causes = {cause for bit, cause in THROTTLES.items() if reasons & bit}
    seen.throttled_by = sorted({*seen.throttled_by, *causes})
    # A container sees the host's process numbers, so ours is counted and not recognised.
    if processes := read(pynvml.nvmlDeviceGetComputeRunningProcesses):
        seen.other_processes = max(seen.other_processes or 0, len(processes) - 1)
