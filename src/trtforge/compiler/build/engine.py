"""Building an engine, through Polygraphy."""

import glob
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from trtforge.compiler.build.network import parse
from trtforge.core import cache, tensors
from trtforge.core.errors import UnsupportedError, explained
from trtforge.core.isolation import CrashError, HangError, isolated
from trtforge.core.records.hardware import BuildSettings
from trtforge.runtime.gpu.lock import Use, gpu_lock
from trtforge.runtime.manifest import Tensor
from trtforge.runtime.tensorrt import library
from trtforge.runtime.tensorrt.profiles import Shapes, open_dims


class Built(BaseModel):
    """The result of a build: how long it took, and the engine's outputs."""

    seconds: float
    outputs: dict[str, Tensor]
    racing_norms: list[str] = []


def build_safely(
    file: Path, shapes: Shapes, settings: BuildSettings, tf32: bool, out: Path, *more: Shapes
) -> Built:
    """Build in a process of its own, within the time limit. Any `more` are further profiles.

    A builder that crashes twice will crash again, so that is a result and not a passing fault.
    """
    job = ("TensorRT's builder", _build_to_file, file, [shapes, *more], settings, tf32, out)
    # A build that uses the GPU starts its own clock, once it has the GPU's lock.
    seconds = None if settings.target.gpu else settings.timeout_s
    for _ in range(2):
        try:
            return isolated(*job, seconds=seconds)
        except HangError:
            raise UnsupportedError(
                f"TensorRT's builder did not finish in {settings.timeout_s:g} s.",
                "If it is slow rather than stuck, raise build.timeout_s in params.yaml.",
            ) from None
        except CrashError as error:
            crash = error
    raise UnsupportedError(str(crash), "Try another precision or TensorRT version.")


def _build_to_file(
    file: Path, profiles: Sequence[Shapes], settings: BuildSettings, tf32: bool, out: Path
) -> Built:
    if settings.target.gpu is None:
        # A portable engine needs no GPU, so it is the same whichever machine builds it.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    library.load(settings.target.runtime.name)
    with ExitStack() as held:
        if settings.target.gpu:
            from trtforge.runtime.gpu.cuda import bus_id

            # Classic TensorRT chooses its kernels by timing them, and remembers those timings.
            held.enter_context(gpu_lock(bus_id(), Use.TIME, seconds=settings.timeout_s))
        start = time.perf_counter()
        serialized, outputs = _build(file, profiles, settings, tf32, alone=True)
        seconds = time.perf_counter() - start
    out.write_bytes(serialized)
    return Built(seconds=seconds, outputs=outputs)


def build(file: Path, shapes: Shapes, settings: BuildSettings, tf32: bool = True) -> Any:
    """Build and return a serialized engine. An axis whose min and max are equal is static in it."""
    return _build(file, [shapes], settings, tf32, alone=False)[0]


def _build(
    file: Path, profiles: Sequence[Shapes], settings: BuildSettings, tf32: bool, alone: bool
) -> tuple[Any, dict[str, Tensor]]:
    """`alone` says that the process is the build's own, and so is the GPU if it uses one."""
    library.commit_process(settings.target.runtime, tf32)
    tensorrt = library.load(settings.target.runtime.name)
    import polygraphy.config

    # Its TensorRT backend reads this once, as it is imported.
    polygraphy.config.USE_TENSORRT_RTX = tensorrt.is_rtx
    from polygraphy.backend.trt import CreateConfig, Profile, engine_bytes_from_network
    from polygraphy.exception import PolygraphyException
    from polygraphy.logger import G_LOGGER

    G_LOGGER.module_severity = G_LOGGER.CRITICAL + 1
    api = tensorrt.api
    builder, network, parser = parse(file, settings.target, open_dims(*profiles))
    filled = [Profile() for _ in profiles]
    for profile, shapes in zip(filled, profiles, strict=True):
        for name, bounds in shapes.items():
            profile.add(glob.escape(name), *bounds)  # Polygraphy takes a name for a pattern.
    workspace = settings.workspace_mib
    make_config = CreateConfig(
        tf32=tf32,
        profiles=filled,
        builder_optimization_level=settings.optimization_level,
        memory_pool_limits=workspace and {api.MemoryPoolType.WORKSPACE: workspace * 2**20},
    )
    with explained("TensorRT refuses the input shapes.", "Check `shapes`.", UnsupportedError):
        config = make_config(builder, network)
    tensorrt.errors.clear()
    if settings.target.turing:
        config.num_compute_capabilities = 1
        config.set_compute_capability(api.ComputeCapability.SM75, 0)
    with (
        _timing_cache(config, settings, alone),
        _progress(api, config, alone and sys.stdout.isatty()),
    ):
        try:
            serialized = engine_bytes_from_network((builder, network, parser), config)
        except PolygraphyException:
            raise tensorrt.failure(f"{settings.target.runtime} cannot build the engine.") from None
    return serialized, {
        out.name: Tensor(dtype=tensors.from_tensorrt(out.dtype.name).name, shape=tuple(out.shape))
        for out in map(network.get_output, range(network.num_outputs))
    }


@contextmanager
def _timing_cache(config: Any, settings: BuildSettings, alone: bool) -> Iterator[None]:
    """Classic TensorRT times its kernels as it builds, and can reuse those timings."""
    if settings.target.runtime.name != "tensorrt":
        yield
        return
    key = settings.target.model_dump()
    timings = config.create_timing_cache(cache.read("timings", key) or b"")
    config.set_timing_cache(timings, ignore_mismatch=False)
    yield
    if alone:  # Timings taken in company would mislead every later build.
        cache.write("timings", key, bytes(config.get_timing_cache().serialize()))


@contextmanager
def _progress(api: Any, config: Any, show: bool) -> Iterator[None]:
    if not show:
        yield
        return
    from rich.progress import Progress

    with Progress(transient=True, redirect_stdout=False, redirect_stderr=False) as bars:
        tasks = {}

        class Monitor(api.IProgressMonitor):
            def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
                tasks[phase] = bars.add_task(phase, total=steps)

            def step_complete(self, phase: str, step: int) -> bool:
                bars.update(tasks[phase], completed=step + 1)
                return True

            def phase_finish(self, phase: str) -> None:
                bars.remove_task(tasks.pop(phase))

        monitor = Monitor()
        config.progress_monitor = monitor
        yield
