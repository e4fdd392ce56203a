"""`trtforge verify`: whether a bundle gives the right outputs on this machine, busy or not."""

import os
from collections.abc import Iterator

from trtforge.core.errors import TrtforgeError
from trtforge.core.precisions import PRECISIONS, order_noise
from trtforge.runtime.backends.tensorrt import open_model
from trtforge.runtime.checks import integrity
from trtforge.runtime.checks.first_load import WrongOutputsError, check_outputs
from trtforge.runtime.checks.load_test import RUNS, run_load_test
from trtforge.runtime.checks.seeded import draw_feed
from trtforge.runtime.engine import Device, find_model, gpu_number
from trtforge.runtime.gpu import cuda


def verify(path: str | os.PathLike[str], device: Device = 0, runs: int = RUNS) -> Iterator[str]:
    """A sentence for each check that passes. The first that fails raises an error."""
    folder, manifest = find_model(path)
    if not (folder / integrity.RECORD).exists():
        raise TrtforgeError(
            f"{folder} is an engine's folder, and not a bundle.",
            "Bundles are in models/package/bundles.",
        )
    if (number := gpu_number(device)) is None:
        raise TrtforgeError("verify checks engines, which need a GPU.", "Give the number of one.")
    yield "Every file matches its checksum."
    loaded, gpu = open_model(folder, manifest, device=number), cuda.find_gpu(number)
    cases = check_outputs(folder, manifest, loaded.part, gpu.name)
    yield f"The outputs for seeded inputs are right on {gpu.name} ({gpu.driver})."
    calls = []
    for seed in range(2):
        for case in cases:
            loaded.part(case.part)(draw_feed(case.inputs, seed))
        calls.append(loaded.driver.last_calls())
    usual_error = PRECISIONS[manifest.built_precision].relative_error
    test = run_load_test(calls[0], calls[1], order_noise(usual_error), runs)
    if test.problem:
        raise WrongOutputsError(
            f"the engine in {folder} is not reliable on {gpu.name}.",
            test.problem,
            "Do not serve it here. Run the project on this kind of GPU, and ship that bundle.",
        )
    yield test.summary
