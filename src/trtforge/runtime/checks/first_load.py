"""Checking a bundle's outputs on the machine that loads it."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from trtforge.core import cache
from trtforge.core.errors import ExhaustedError, TrtforgeError
from trtforge.core.logs import log
from trtforge.core.precisions import PRECISIONS
from trtforge.core.samples import Infer
from trtforge.core.stored import sha256
from trtforge.core.tensors import Arrays, is_float
from trtforge.runtime.backends.onnxruntime import open_on_cpu
from trtforge.runtime.checks import integrity
from trtforge.runtime.checks.self_check import (
    Case,
    Discontinuities,
    SelfCheck,
    candidate_cases,
    whole_ports,
)
from trtforge.runtime.gpu import cuda
from trtforge.runtime.manifest import Manifest
from trtforge.runtime.program import Program
from trtforge.runtime.tensorrt import library

# A bundle with no self-check has no measured error either, so its limits are wide.
WIDER, TIGHTEST = 10, 0.01
NUDGE = 2e-3
PartRunner = Callable[[int | None], Infer]
"""Gives what runs one engine of a split model or, for None, the whole model."""


class WrongOutputsError(TrtforgeError):
    """A bundle's engine gives wrong outputs on this machine."""


class CannotCheckError(TrtforgeError):
    """A bundle holds nothing to check its outputs against."""


def check_first_load(folder: Path, manifest: Manifest, loaded: Program) -> None:
    """Check a bundle's outputs, once for each card, driver and runtime."""
    if not (folder / integrity.RECORD).exists():
        return
    device = loaded.runners[0].plan.device
    gpu, using = cuda.find_gpu(device), library.installed(manifest.settings.target.runtime.name)
    key = [sha256(folder / integrity.CHECKSUMS), gpu.model_dump(), cuda.driver_build(), str(using)]
    if cache.read("checked bundle", key):
        return
    try:
        check_outputs(folder, manifest, loaded.part, gpu.name)
    except CannotCheckError as error:
        if integrity.read_record(folder)["machine"]["gpu"] != gpu.model_dump():
            log.warning(f"{folder} was not validated on this GPU and driver, and {error}")
        return
    loaded.keep_kernels()
    cache.write("checked bundle", key, b"passed")


def check_outputs(folder: Path, manifest: Manifest, part: PartRunner, where: str) -> list[Case]:
    """Raise unless the bundle gives the right outputs. Returns the cases that showed it."""
    if (folder / SelfCheck.FILE).exists():
        cases = SelfCheck.load(folder).cases
        problems = [problem for case in cases for problem in case.problems(part(case.part))]
    else:
        cases, problems = _against_the_cpu_graph(folder, manifest, part(None))
    if problems:
        raise WrongOutputsError(
            f"the engine in {folder} gives wrong outputs on {where}.",
            *problems,
            "Do not serve it here. Run the project on this kind of GPU, and ship that bundle.",
        )
    return cases


def _against_the_cpu_graph(
    folder: Path, manifest: Manifest, infer: Infer
) -> tuple[list[Case], list[str]]:
    """One case that passes is enough, since a sound engine may be poor on some seeded inputs."""
    way_out = "Run the project again with this release of trtforge, and ship that bundle."
    try:
        reference = open_on_cpu(folder, manifest).run
    except ExhaustedError:
        raise
    except TrtforgeError as error:
        raise CannotCheckError(
            "its outputs cannot be checked: it has no self-check, and its CPU graph cannot run.",
            error.summary,
            way_out,
        ) from error
    accuracy = integrity.read_record(folder)["result"].get("accuracy") or {}
    measured = accuracy.get("relative_error") or 0
    usual_error = PRECISIONS[manifest.built_precision].relative_error
    tightest = max(TIGHTEST, WIDER * max(usual_error, measured))
    selected = [name for name, port in manifest.interface.outputs.items() if port.selected]

    def nudged(feed: Arrays) -> Arrays:
        return reference(_nudged(feed))

    ports, jumps, problems = whole_ports(manifest), Discontinuities(selected), list[str]()
    for case in candidate_cases(manifest, None, ports, reference, nudged, tightest, jumps):
        if not (own := case.problems(infer)):
            return [case], []
        problems = problems or own
    if not problems:
        raise CannotCheckError(
            "its outputs cannot be checked: the model shows nothing on seeded inputs.", way_out
        )
    return [], problems


def _nudged(feed: Arrays) -> Arrays:
    """The floats move about as far as fp16 would round them, which shows the unstable outputs."""
    random = np.random.default_rng(0)
    return feed | {
        name: np.asarray(array * (1 + NUDGE * random.uniform(-1, 1, array.shape)), array.dtype)
        for name, array in feed.items()
        if is_float(array.dtype)
    }
