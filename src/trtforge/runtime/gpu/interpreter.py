"""A part of a split model that our own kernels run, with every shape worked out on the GPU.

The kernels leave a batch to ONNX Runtime where they could not give exactly its outputs.
"""

import functools
import math
import re
from collections.abc import Mapping
from itertools import accumulate
from typing import Any, ClassVar, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from pydantic import BaseModel

from trtforge.core import tensors
from trtforge.core.errors import ExhaustedError
from trtforge.core.logs import log
from trtforge.core.tensors import Array, Arrays, Shape
from trtforge.runtime.gpu import cuda, kernels
from trtforge.runtime.gpu.workspace import TYPES, Workspace
from trtforge.runtime.tensorrt.runner import Buffer, Runner

SOURCES = ("arrays", "selection", "shapes", "interpreter")
# These follow arrays.cu.
AXES, MOST_INPUTS, THREADS, OPTIONS, SATURATED = 6, 128, 256, 4, 2**31 - 1
REAL, WHOLE, TRUTH = range(3)
CELL_BYTES = 4
ABSENT = ~0
"""The operand for an optional input that is left out."""
BLOCKS_IN_A_LEVEL = 512
FIRST_CELLS = (2**20, 2**14)  # On the GPU, and for the outputs.


@functools.cache
def operators() -> dict[str, int]:
    """The number of each in `enum Operator`."""
    code = re.sub("//.*", "", kernels.read_source("arrays"))
    (body,) = re.findall(r"enum Operator \{(.*?)\}", code, re.DOTALL)
    return {name: number for number, name in enumerate(re.findall(r"\w+", body))}


class Instruction(NamedTuple):
    """One node. An operand is an earlier instruction's number, or `~n` for a known array."""

    operator: str
    operands: tuple[int, ...]
    options: tuple[int, ...]
    guard: int
    """It runs only if this operand was made."""
    is_small: bool
    """Whether it is arithmetic on shapes, or gives a view."""


class KernelProgram(BaseModel):
    """A graph as instructions. The known arrays are `ABSENT`, the inputs, then the constants."""

    VERSION: ClassVar[int] = 1
    """Raise it when an instruction changes its meaning. ONNX Runtime runs a part of any other."""

    version: int
    inputs: list[str]
    constants: list[tuple[int, Shape, list[int]]]
    """Each one's kind and shape, and the bits of its values."""
    levels: list[list[Instruction]]
    """No instruction reads another of its level. The last level has one for each output."""
    outputs: dict[str, str]
    """The type of each."""

    def tables(self, record: np.dtype) -> tuple[dict[str, Array], list[int]]:
        """The tables that `struct Run` points to, and the number of blocks in each level."""
        nodes, operands, owners, sizes = list[Any](), list[int](), list[int](), []
        for level in self.levels:
            large = sum(not each.is_small for each in level)
            share, before = max(1, BLOCKS_IN_A_LEVEL // max(1, large)), len(owners)
            for operator, own, options, guard, is_small in level:
                options, blocks = (*options, *[0] * OPTIONS)[:OPTIONS], 1 if is_small else share
                number, first_block = operators()[operator], len(owners)
                owners += [len(nodes)] * blocks
                nodes.append((number, len(operands), len(own), guard, options, first_block, blocks))
                operands += own
            sizes.append(len(owners) - before)
        found = {"inputs": np.array(operands, "i8"), "node_of_block": np.array(owners, "i8")}
        return found | {"nodes": np.array(nodes, record)}, sizes


class Interpreter:
    """Runs one program on one stream, as a CUDA graph that serves inputs of every shape."""

    def __init__(self, program: KernelProgram, stream: cuda.Stream, device: int) -> None:
        self._program, self._stream, self._device = program, stream, device
        self._workspace = workspace = Workspace(SOURCES, stream, device)
        self._staged: dict[str, Buffer] = {}
        tables, sizes = program.tables(workspace.struct("Node"))
        slot, count = workspace.struct("Slot"), len(tables["nodes"])
        slots = cuda.DeviceMemory(count * slot.itemsize)
        known, self._known = self._upload("known", self._known_arrays())
        state, self._state = self._upload("state", np.zeros(1, workspace.struct("Run")))
        for name, table in tables.items():
            self._state[name] = self._upload(name, table)[0]
        self._state["known"], self._state["slots"], self._slots = known, slots.address, slots
        self._reserve(*FIRST_CELLS)
        _, self._ended = workspace.buffer("ended", self._state.dtype, (1,))
        _, self._made = workspace.buffer("made", slot, (len(program.outputs),))
        with stream.deferred() as self._steps:
            stream.copy(state, self._state.ctypes.data, self._state.nbytes)
            stream.copy(
                known, self._known.ctypes.data, self._known[: 1 + len(program.inputs)].nbytes
            )
            stream.fill(slots, 0)
            for size, first in zip(sizes, accumulate(sizes, initial=0), strict=False):
                workspace.launch("run_level", size * THREADS, 1, state, first, block=THREADS)
            stream.copy(self._ended.ctypes.data, state, self._ended.nbytes)
            last = slots.address + slots.size - self._made.nbytes
            stream.copy(self._made.ctypes.data, last, self._made.nbytes)
        stream.wait()

    def run(self, feed: Mapping[str, Buffer | Array]) -> Arrays | None:
        """The outputs, or None for a batch that is left to ONNX Runtime.

        A buffer is read on the GPU, once the work that is queued on this stream is done.
        """
        for number, name in enumerate(self._program.inputs, 1):
            given = feed[name]
            if given.dtype.name not in TYPES or len(given.shape) > AXES:
                return None
            buffer = given if isinstance(given, Buffer) else self._stage(name, given)
            kind = TYPES[buffer.dtype.name]
            self._known[number] = _array(buffer.device.address, kind, buffer.shape)
        while True:
            if self._graph:
                self._stream.launch(self._graph)
            else:
                self._queue_steps()
            self._stream.wait()
            if not self._ended["has_stopped"][0]:
                return self._outputs()
            if not self._grow():
                return None

    @functools.cached_property
    def _graph(self) -> cuda.Graph | None:
        return self._stream.capture(self._queue_steps)

    def _queue_steps(self) -> bool:
        self._stream.replay(self._steps)
        return True

    def _known_arrays(self) -> Array:
        constants = self._program.constants
        cells = np.array([bits for _, _, own in constants for bits in own], np.int32)
        address = self._upload("constants", cells)[0]
        rows = [_array(0, 0, ())] * (1 + len(self._program.inputs))
        for kind, shape, own in constants:
            rows.append(_array(address, kind, shape))
            address += CELL_BYTES * len(own)
        return np.array(rows, self._workspace.struct("Array"))

    def _upload(self, name: str, array: Array) -> tuple[int, Array]:
        address, pinned = self._workspace.buffer(name, array.dtype, array.shape)
        pinned[...] = array
        self._stream.copy(address, pinned.ctypes.data, array.nbytes)
        return address, pinned

    def _stage(self, name: str, array: Array) -> Buffer:
        if name not in self._staged or self._staged[name].dtype != array.dtype:
            self._staged[name] = Buffer(array.dtype)
        buffer = self._staged[name]
        buffer.reshape(array.shape)
        tensors.write_device_bytes(array, buffer.dtype, name, buffer.host.bytes)
        self._stream.copy(buffer.device.address, buffer.host.address, buffer.size)
        return buffer

    def _reserve(self, on_gpu: int, for_outputs: int) -> None:
        """The kernels write the outputs straight into pinned memory."""
        address = self._workspace.scratch("cells", CELL_BYTES * on_gpu)
        if for_outputs != self._state["capacity"][0, 1]:
            self._results = cuda.PinnedMemory(CELL_BYTES * for_outputs)
        self._state["memory"][0] = address, self._results.address
        self._state["capacity"][0] = on_gpu, for_outputs

    def _grow(self) -> bool:
        """False if the run stopped for another reason than memory, or if there is too little."""
        held, used = self._state["capacity"][0], self._ended["used"][0]
        wanted = np.where(used > held, 2 * used, held)
        if (used <= held).all() or CELL_BYTES * wanted.sum() > cuda.free_bytes(self._device) / 2:
            return False
        try:
            self._reserve(*wanted.tolist())
        except ExhaustedError:
            self._state["memory"][0, 0] = self._workspace.scratch("cells", 0)
            return False
        return True

    def _outputs(self) -> Arrays:
        found, results = {}, self._results
        made = self._made["array"].tolist()
        for (name, dtype), own in zip(self._program.outputs.items(), made, strict=True):
            address, kind, size, rank, shape = own
            cells = np.ndarray(size, "if"[kind == REAL], results.bytes, address - results.address)
            found[name] = cells.astype(dtype).reshape(shape[:rank])
        return found


class PartKernels:
    """A program with an interpreter for each execution context that it follows."""

    def __init__(self, program: KernelProgram, device: int) -> None:
        self._program, self._device, self._has_warned = program, device, False
        self._interpreters = WeakKeyDictionary[Runner, Interpreter]()
        kernels.load(("outputs", *SOURCES), device)  # Whatever is missing shows now.

    def run(self, runner: Runner, feed: Mapping[str, Buffer | Array]) -> Arrays | None:
        """As `Interpreter.run`, on the stream of a context that the caller has to itself."""
        with cuda.Using(self._device):
            if runner not in self._interpreters:
                self._interpreters[runner] = Interpreter(self._program, runner.stream, self._device)
            outputs = self._interpreters[runner].run(feed)
        if outputs is None and not self._has_warned:
            self._has_warned = True
            log.warning(
                "The GPU kernels met NaN, a number or a form that they do not take, or too little "
                "memory. Such batches run part of the model on the CPU, which is slower."
            )
        return outputs


def _array(address: int, kind: int, shape: Shape) -> tuple[Any, ...]:
    """The fields of `struct Array`."""
    return address, kind, math.prod(shape), len(shape), (*shape, *[0] * AXES)[:AXES]
