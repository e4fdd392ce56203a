"""The load test: several execution contexts of an engine at once, beside memory-bound work.

A race between kernels may never show on a quiet GPU. Outputs are compared on the GPU, bit for bit,
and only those of a run that differs are copied to the host.
"""

import functools
import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from trtforge.core import tensors
from trtforge.core.errors import ExhaustedError
from trtforge.core.records.load_test import LoadTest
from trtforge.core.tensors import Array, Arrays
from trtforge.runtime.gpu import cuda
from trtforge.runtime.gpu.kernels import Kernels
from trtforge.runtime.tensorrt.runner import Buffer, EngineCall, Runner

SOURCE = Path(__file__).with_suffix(".cu")
# A fault that spoils 1 run in 1,000 shows in this many with a probability of 95%.
RUNS = 3000
# An engine that is slower than this for each run stops early, and its record has the count.
SECONDS_PER_RUN = 0.02
# A quick engine goes on for this long, or to four times the runs.
LEAST_SECONDS = 1.0
STREAMS = 3
# Each race needs its own timing, so rounds differ in how much other work there is.
STIRRED_SHARES = (1, 0, 1 / 8)
MOST_IN_A_ROUND = 16
ROUND_BYTES = 2**26
COMPARING_THREADS = 2**16
WORD = 4


def run_load_test(
    calls: Sequence[EngineCall], others: Sequence[EngineCall], noise: float, runs: int = RUNS
) -> LoadTest:
    """Test each engine of a model.

    `others` are the same engines' calls on other samples. Runs alternate between the two, because
    a kernel that reads stale data goes unseen where the last run left the same values. `noise` is
    the relative error that summing in another order may cause.
    """
    tests = []
    for call in calls:
        alike = (other.feed for other in others if _signature(other) == _signature(call))
        tests.append(_test_engine(call, [call.feed, *itertools.islice(alike, 1)], noise, runs))
    edges = [test.programmatic_edges for test in tests]
    worst = max(tests, key=lambda test: (test.wrong > 0, test.worst_error, -test.runs))
    worst.programmatic_edges = None if None in edges else sum(filter(None, edges))
    return worst


def row_error(actual: Array, expected: Array) -> float:
    """The worst row's relative error or, for integers, its share of differing values. At most 1."""
    if actual.shape != expected.shape:
        return 1.0
    got, want = (np.atleast_2d(tensors.portable(each)) for each in (actual, expected))
    differs = (got != want).reshape(len(got), -1)
    if not tensors.is_float(want.dtype):
        return float(differs.mean(1).max(initial=0)) if differs.size else 0.0
    errors = (tensors.relative_error(got[row], want[row]) for row in np.flatnonzero(differs.any(1)))
    return min(1.0, max(errors, default=0.0))


class _Packing:
    """Where each of some tensors lies in one block of memory."""

    def __init__(self, buffers: Mapping[str, Buffer]) -> None:
        self._tensors = {name: (b.dtype, b.shape, b.size) for name, b in buffers.items()}
        sizes = (-(-buffer.size // 256) * 256 for buffer in buffers.values())
        *offsets, self.size = itertools.accumulate(sizes, initial=0)
        self._offsets = dict(zip(buffers, offsets, strict=True))

    def pack(self, stream: cuda.Stream, buffers: Mapping[str, Buffer], block: int) -> None:
        """Queue copies from the buffers into the block at an address."""
        for name, (_, _, size) in self._tensors.items():
            stream.copy(block + self._offsets[name], buffers[name].device.address, size)

    def unpack(self, stream: cuda.Stream, buffers: Mapping[str, Buffer], block: int) -> None:
        """Queue copies from the block at an address into the buffers."""
        for name, (_, _, size) in self._tensors.items():
            stream.copy(buffers[name].device.address, block + self._offsets[name], size)

    def read(self, block: Array) -> Arrays:
        """The tensors in a block's bytes."""
        return {
            name: tensors.read_device_bytes(block[self._offsets[name] :], dtype, shape)
            for name, (dtype, shape, _) in self._tensors.items()
        }


class _QuietRuns:
    """The inputs of each feed on the GPU, and the outputs that they give when nothing else runs."""

    def __init__(self, runner: Runner, feeds: Sequence[Arrays]) -> None:
        runner.run(feeds[0])
        feeds = feeds if runner.has_fixed_outputs else feeds[:1]
        self.inputs, self.outputs = _Packing(runner.inputs), _Packing(runner.outputs)
        self.given = cuda.DeviceMemory(len(feeds) * self.inputs.size)
        self.expected = cuda.DeviceMemory(len(feeds) * self.outputs.size)
        self.arrays: list[Arrays] = []
        stream = runner.stream
        stream.fill(self.expected, 0)
        for number, feed in enumerate(feeds):
            self.arrays.append(runner.run(feed))
            self.inputs.pack(stream, runner.inputs, self.given.address + number * self.inputs.size)
            block = self.expected.address + number * self.outputs.size
            self.outputs.pack(stream, runner.outputs, block)
        stream.wait()


class _LoadedStream:
    """One execution context. It keeps the outputs of each run of a round, to compare them."""

    def __init__(self, runner: Runner, quiet: _QuietRuns, slots: int) -> None:
        self.runner, self._quiet, self._slots = runner, quiet, slots
        self._kept = cuda.DeviceMemory(slots * quiet.outputs.size)
        self._flags = cuda.PinnedMemory(slots * WORD)
        runner.stream.fill(self._kept, 0)

    def queue_run(self, slot: int) -> None:
        """Queue a run whose outputs go to this slot."""
        quiet, runner = self._quiet, self.runner
        given = quiet.given.address + slot % len(quiet.arrays) * quiet.inputs.size
        kept = self._kept.address + slot * quiet.outputs.size
        runner.launcher.launch(
            ("load test", slot),
            functools.partial(quiet.inputs.unpack, runner.stream, runner.inputs, given),
            functools.partial(quiet.outputs.pack, runner.stream, runner.outputs, kept),
        )

    def queue_comparison(self, kernels: Kernels) -> None:
        """Queue the comparison of every slot with its quiet run."""
        quiet, self._flags.bytes[:] = self._quiet, 0
        words = quiet.outputs.size // WORD
        grid = max(1, min(words, COMPARING_THREADS)), self._slots
        memory = self._kept.address, quiet.expected.address
        sizes = words, len(quiet.arrays)
        kernels.launch(
            "flag_differences", self.runner.stream, *grid, *memory, *sizes, self._flags.address
        )

    def differences(self) -> Iterator[tuple[float, str]]:
        """For each run of the round that differs, its worst error and the output that has it."""
        quiet, stream = self._quiet, self.runner.stream
        stream.wait()
        for slot in map(int, np.flatnonzero(self._flags.bytes.view(np.uint32))):
            block = np.empty(quiet.outputs.size, np.uint8)
            stream.copy(block.ctypes.data, self._kept.address + slot * block.size, block.size)
            stream.wait()
            actual, expected = quiet.outputs.read(block), quiet.arrays[slot % len(quiet.arrays)]
            yield max((row_error(actual[name], expected[name]), name) for name in expected)


def _test_engine(call: EngineCall, feeds: Sequence[Arrays], noise: float, runs: int) -> LoadTest:
    first = Runner(call.plan, call.profile)
    quiet, device = _QuietRuns(first, feeds), call.plan.device
    slots = 2 * min(max(1, ROUND_BYTES // (2 * quiet.outputs.size + 1)), MOST_IN_A_ROUND // 2)
    streams = [_LoadedStream(first, quiet, slots)]
    kernels = Kernels(SOURCE.read_text(), ["flag_differences", "stir_memory"], device)
    stirred, stirring = (
        cuda.DeviceMemory(2 * cuda.attribute("L2_CACHE_SIZE", device)),
        cuda.Stream(),
    )
    bytes_each = first.device_bytes + slots * quiet.outputs.size
    while len(streams) < STREAMS and cuda.free_bytes(device) > 2 * bytes_each:
        try:
            (runner := Runner(call.plan, call.profile)).run(feeds[0])
            streams.append(_LoadedStream(runner, quiet, slots))
        except ExhaustedError:  # Serving would then open no more contexts either.
            break
    test = LoadTest(
        runs=0, streams=len(streams), programmatic_edges=first.launcher.programmatic_edges
    )
    started = time.monotonic()
    for share in itertools.cycle(STIRRED_SHARES):
        if _is_done(test.runs, runs, time.monotonic() - started):
            break
        for slot in range(slots):
            if words := int(share * stirred.size) // WORD:
                kernels.launch("stir_memory", stirring, words, 1, stirred.address, words)
            for stream in streams:
                stream.queue_run(slot)
        for stream in streams:
            stream.queue_comparison(kernels)
        for error, output in [found for stream in streams for found in stream.differences()]:
            test.differing += 1
            test.wrong += error > noise
            if error > test.worst_error:
                test.worst_error, test.worst_output = error, output
        stirring.wait()
        test.runs += slots * len(streams)
    return test


def _is_done(done: int, wanted: int, seconds: float) -> bool:
    if done < wanted:
        return done > 0 and seconds > SECONDS_PER_RUN * wanted
    return seconds > LEAST_SECONDS or done >= 4 * wanted


def _signature(call: EngineCall) -> object:
    return call.plan, call.profile, {name: array.shape for name, array in call.feed.items()}
