"""The few CUDA driver objects that running an engine takes. Each frees itself."""

import ctypes
import functools
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from cuda.bindings import driver

from trtforge.core.errors import ExhaustedError, TrtforgeError
from trtforge.core.records.hardware import Gpu

DEVICE = 0  # The first of CUDA_VISIBLE_DEVICES.
Step = tuple[Any, ...]
"""A copy or a kernel launch: a driver function, then all its arguments but the stream."""


class CudaError(TrtforgeError):
    """A driver call failed."""


class NoGpuError(TrtforgeError):
    """There is no driver, or it shows no device."""


def check(result: tuple[Any, ...]) -> Any:
    """The value or values of a driver call, or the error that its status stands for."""
    status, *values = result
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise ExhaustedError(
            "the GPU is out of memory.",
            "Stop other programs that use it, or lower the batch size, and run again.",
        )
    if status != driver.CUresult.CUDA_SUCCESS:
        raise CudaError(f"CUDA reported {status.name}.")
    return values[0] if len(values) == 1 else tuple(values) or None


@functools.cache
def find_gpu(index: int = DEVICE) -> Gpu:
    """One of the GPUs that CUDA_VISIBLE_DEVICES leaves in sight."""
    try:
        (status,) = driver.cuInit(0)
    except Exception:  # The bindings raise a type of their own where there is no libcuda.
        raise NoGpuError("no NVIDIA driver is installed.") from None
    if status != driver.CUresult.CUDA_SUCCESS:
        raise NoGpuError(f"the NVIDIA driver shows no GPU ({status.name}).")
    if not 0 <= index < (count := check(driver.cuDeviceGetCount())):
        raise TrtforgeError(
            f"there is no GPU {index}: this process sees {count}, numbered from 0.",
            "Give another `device`, or change CUDA_VISIBLE_DEVICES.",
        )
    device = check(driver.cuDeviceGet(index))
    major, minor = (attribute(f"COMPUTE_CAPABILITY_{part}", index) for part in ("MAJOR", "MINOR"))
    version = check(driver.cuDriverGetVersion())
    return Gpu(
        name=check(driver.cuDeviceGetName(128, device)).split(b"\0")[0].decode(),
        compute_capability=f"{major}.{minor}",
        memory_mib=check(driver.cuDeviceTotalMem(device)) // 2**20,
        driver=f"CUDA {version // 1000}.{version % 1000 // 10}",
    )


def driver_build() -> str:
    """The driver's exact version, which `Gpu.driver` lacks. Empty where the system hides it."""
    with suppress(OSError):
        return Path("/proc/driver/nvidia/version").read_text()
    return ""


def gpus_like_the_first() -> list[str]:
    """For each GPU of the first one's kind, the CUDA_VISIBLE_DEVICES that shows it alone."""
    first, count = find_gpu(), check(driver.cuDeviceGetCount())
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else list(map(str, range(count)))
    return [names[index].strip() for index in range(count) if find_gpu(index) == first]


def bus_id() -> str:
    """Which physical card this is, whatever CUDA_VISIBLE_DEVICES says."""
    find_gpu()
    text = check(driver.cuDeviceGetPCIBusId(32, check(driver.cuDeviceGet(DEVICE))))
    return text.split(b"\0")[0].decode()


@functools.cache
def _primary_context(device: int) -> Any:
    find_gpu(device)
    return check(driver.cuDevicePrimaryCtxRetain(check(driver.cuDeviceGet(device))))


def activate(device: int = DEVICE) -> None:
    """Make the context that TensorRT and PyTorch share current on this thread."""
    check(driver.cuCtxSetCurrent(_primary_context(device)))


class Using:
    """Works on one GPU for a while, and leaves the thread with the context that it had."""

    def __init__(self, device: int) -> None:
        self._context = _primary_context(device)

    def __enter__(self) -> None:
        check(driver.cuCtxPushCurrent(self._context))

    def __exit__(self, *_: object) -> None:
        driver.cuCtxPopCurrent()


def free_later(owner: object, free: Callable[[Any], Any], handle: Any) -> None:
    """Free something of the current context, once its owner is gone."""
    weakref.finalize(owner, _free, check(driver.cuCtxGetCurrent()), free, handle).atexit = False


def _free(context: Any, free: Callable[[Any], Any], handle: Any) -> None:
    """Any thread may drop the last reference, whichever GPU it works on."""
    driver.cuCtxPushCurrent(context)
    free(handle)
    driver.cuCtxPopCurrent()


class DeviceMemory:
    """An allocation on the GPU."""

    def __init__(self, size: int) -> None:
        self.size = max(size, 1)  # TensorRT wants an address even for an empty tensor.
        self.address = int(check(driver.cuMemAlloc(self.size)))
        free_later(self, driver.cuMemFree, self.address)


class PooledMemory:
    """An allocation that is made and freed in a stream's order, and so never stalls the GPU."""

    def __init__(self, size: int, stream: "Stream") -> None:
        self.size = size
        self.address = int(check(driver.cuMemAllocAsync(size, stream.handle)))
        free = driver.cuMemFreeAsync
        free_later(self, lambda address: free(address, stream.handle), self.address)


class PinnedMemory:
    """Page-locked host memory, which the GPU copies from and to directly."""

    def __init__(self, size: int) -> None:
        self.address = int(check(driver.cuMemHostAlloc(max(size, 1), 0)))
        self.bytes = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(self.address))
        free_later(self, driver.cuMemFreeHost, self.address)


class Event:
    """A CUDA event."""

    def __init__(self) -> None:
        self.handle = check(driver.cuEventCreate(0))
        free_later(self, driver.cuEventDestroy, self.handle)

    def wait(self) -> None:
        """Block until the GPU has reached this event."""
        check(driver.cuEventSynchronize(self.handle))

    def ms_since(self, start: "Event") -> float:
        """The GPU's time from an earlier event to this one."""
        return check(driver.cuEventElapsedTime(start.handle, self.handle))


class Graph:
    """A CUDA graph in which no kernel starts before those that it depends on have ended."""

    def __init__(self, captured: Any) -> None:
        try:
            self.programmatic_edges = use_full_dependencies(captured)
            """How many edges of the graph as captured would have let a kernel start early."""
            self.handle = check(driver.cuGraphInstantiate(captured, 0))
        finally:
            driver.cuGraphDestroy(captured)
        free_later(self, driver.cuGraphExecDestroy, self.handle)

    def launch(self, stream: int) -> None:
        """Queue it on the stream that has this address."""
        check(driver.cuGraphLaunch(self.handle, stream))


def use_full_dependencies(graph: Any) -> int:
    """Replace each programmatic edge of a graph with a full dependency, and count them.

    From compute capability 9.0, TensorRT lets a kernel start before the one ahead of it has ended
    (programmatic dependent launch). On a busy GPU some of its kernels then read stale data.
    """
    replaced = 0
    if count := check(driver.cuGraphGetEdges(graph, 0))[-1]:
        edges = list(zip(*check(driver.cuGraphGetEdges(graph, count))[:3], strict=True))
        if early := [edge for edge in edges if edge[2].type]:
            check(driver.cuGraphRemoveDependencies(graph, *_columns(early), len(early)))
        lacking = {(int(start), int(end)): (start, end) for start, end, _ in early}
        for start, end, _ in (edge for edge in edges if not edge[2].type):
            lacking.pop((int(start), int(end)), None)
        if full := [(*pair, driver.CUgraphEdgeData()) for pair in lacking.values()]:
            check(driver.cuGraphAddDependencies(graph, *_columns(full), len(full)))
        replaced = len(early)
    count = check(driver.cuGraphGetNodes(graph, 0))[-1]
    for node in check(driver.cuGraphGetNodes(graph, count))[0] if count else ():
        kind = check(driver.cuGraphNodeGetType(node))
        if kind == driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_GRAPH:
            replaced += use_full_dependencies(check(driver.cuGraphChildGraphNodeGetGraph(node)))
        elif kind == driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL:
            raise CudaError("the body of a conditional graph node cannot be edited.")
    return replaced


def _columns(rows: list[Any]) -> list[list[Any]]:
    return [list(column) for column in zip(*rows, strict=True)]


class Stream:
    """A CUDA stream."""

    def __init__(self) -> None:
        self.handle = check(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self.address = int(self.handle)
        self._deferred: list[Step] | None = None
        free_later(self, driver.cuStreamDestroy, self.handle)

    @contextmanager
    def deferred(self) -> Iterator[list[Step]]:
        """Collect the steps that `copy`, `fill` and `launch_kernel` would queue, for `replay`.

        Equal steps do equal work, so they can be the key of a CUDA graph that holds them.
        """
        self._deferred = []
        try:
            yield self._deferred
        finally:
            self._deferred = None

    def replay(self, steps: Iterable[Step]) -> None:
        """Queue steps that were deferred."""
        for step in steps:
            self._queue(*step)

    def launch_kernel(
        self, function: int, grid: tuple[int, int], block: int, arguments: tuple[int, ...]
    ) -> None:
        """Queue a kernel, each of whose parameters is an address or a `long long`."""
        self._queue(_launch_kernel, function, grid, block, arguments)

    def wait(self) -> None:
        """Block until all that was queued is done."""
        check(driver.cuStreamSynchronize(self.handle))

    def record(self, event: Event) -> None:
        """Queue an event."""
        check(driver.cuEventRecord(event.handle, self.handle))

    def launch(self, graph: Graph) -> None:
        """Queue a captured graph."""
        check(driver.cuGraphLaunch(graph.handle, self.handle))

    def copy(self, target: int, source: int, size: int) -> None:
        """Queue a copy of bytes between two addresses, on the host or the device."""
        if size:
            self._queue(driver.cuMemcpyAsync, target, source, size)

    def copy_rows(
        self, target: int, target_pitch: int, source: int, source_pitch: int, width: int, rows: int
    ) -> None:
        """Queue a copy of rows on the device. A pitch is the bytes from one row to the next."""
        if rows == 1 or not width:
            return self.copy(target, source, width)
        plan = driver.CUDA_MEMCPY2D()
        plan.srcMemoryType = plan.dstMemoryType = driver.CUmemorytype.CU_MEMORYTYPE_DEVICE
        plan.srcDevice, plan.srcPitch = source, source_pitch
        plan.dstDevice, plan.dstPitch = target, target_pitch
        plan.WidthInBytes, plan.Height = width, rows
        check(driver.cuMemcpy2DAsync(plan, self.handle))

    def fill(self, memory: DeviceMemory, byte: int) -> None:
        """Queue the filling of device memory with one byte."""
        self._queue(driver.cuMemsetD8Async, memory.address, byte, memory.size)

    def capture(self, work: Callable[[], bool]) -> Graph | None:
        """The work as a CUDA graph, or None where it cannot be captured."""
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        check(driver.cuStreamBeginCapture(self.handle, mode))
        try:
            done = work()
        except CudaError:
            done = False
        finally:
            status, captured = driver.cuStreamEndCapture(self.handle)
        if status != driver.CUresult.CUDA_SUCCESS:
            return None
        if not done:
            driver.cuGraphDestroy(captured)
            return None
        try:
            return Graph(captured)
        except CudaError:
            return None

    def _queue(self, call: Callable[..., Any], *arguments: Any) -> None:
        if self._deferred is None:
            check(call(*arguments, self.handle))
        else:
            self._deferred.append((call, *arguments))


def _launch_kernel(
    function: int, grid: tuple[int, int], block: int, arguments: tuple[int, ...], stream: Any
) -> Any:
    types = (ctypes.c_longlong,) * len(arguments)
    return driver.cuLaunchKernel(function, *grid, 1, block, 1, 1, 0, stream, (arguments, types), 0)


def queue_wait(stream: int, other: int) -> None:
    """Make a stream's later work wait for all that another has queued. The host does not wait."""
    event = Event()
    check(driver.cuEventRecord(event.handle, other))
    check(driver.cuStreamWaitEvent(stream, event.handle, 0))


def wait_for_default_stream() -> None:
    """Block until the current context's legacy default stream is idle."""
    check(driver.cuStreamSynchronize(0))


def l2_bytes() -> int:
    """The size of the GPU's L2 cache."""
    return attribute("L2_CACHE_SIZE")


def attribute(name: str, index: int = DEVICE) -> int:
    """One of the driver's figures for a GPU."""
    which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return check(driver.cuDeviceGetAttribute(which, check(driver.cuDeviceGet(index))))


def free_bytes(device: int = DEVICE) -> int:
    """How much of the GPU's memory is free."""
    activate(device)
    return check(driver.cuMemGetInfo())[0]
