"""`trtforge doctor`."""

from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

from tabulate import tabulate

from trtforge.compiler.build.machine import find_machine
from trtforge.compiler.build.support import SHAPES, probe_support
from trtforge.core.logs import log
from trtforge.core.precisions import PRECISIONS
from trtforge.project.extras import installed_extras

BUILT = [precision for precision in PRECISIONS if precision != "auto"]
LEVELS = {"full": "builds", "weights": "weights only", "none": "does not build"}
NOT_ON_CARD = "not on this GPU"


def doctor(runtime: str) -> None:
    """Print the runtime, the GPU, the installed extras, and which precisions build."""
    machine = find_machine(runtime)
    print(f"Runtime: {machine.runtime}\nCPU:     {machine.cpu}")
    if gpu := machine.gpu:
        print(
            f"GPU:     {gpu.name}, compute capability {gpu.compute_capability}, "
            f"{gpu.memory_mib:,} MiB, {gpu.driver}"
        )
        print("Engines are built, validated and timed here.")
    else:
        print(f"GPU:     none usable: {machine.no_gpu_reason}")
        print("Engines are built here, their graphs are validated by emulation, and none is timed.")
    extras = installed_extras()
    for heading, state in (("Extras: ", True), ("Missing:", False)):
        names = sorted(name for name in extras if extras[name] == state)
        print(heading, ", ".join(names) or "none")
    if len(found := sorted(set(metadata.packages_distributions().get("onnxruntime", ())))) > 1:
        log.warning(
            f"{' and '.join(found)} overwrite each other. Uninstall both, then install one."
        )
    with ThreadPoolExecutor(2) as pool:
        supports = pool.map(lambda precision: probe_support(precision, machine.target()), BUILT)
    lines = [
        [p, *(NOT_ON_CARD if gpu and gpu.lacks(p) else LEVELS[s.operators[op]] for op in SHAPES)]
        for p, s in zip(BUILT, supports, strict=True)
    ]
    print(f"\n{tabulate(lines, ['Precision', *SHAPES])}")
