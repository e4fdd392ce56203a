"""Each task's peak memory, with a small seeded model, at some samples and at ten times as many.

    python benchmarks/task_memory.py [NAME...]

The target: no stage that reads every sample takes more than 1.5 times as much.
"""

import re
import sys
import tempfile
from pathlib import Path

from common import Project

from tiny_tasks import MAKERS  # isort: skip - `common` puts it on the path

COUNTS = {
    "yolo": 200, "segmentation": 100, "entities": 500, "answers": 200, "ranking": 100, "speech": 50,
}  # fmt: skip
STAGES = ("dataset", "reference", "validate")
STAGE = """import sys
from trtforge.project import Cell
Cell("net", sys.argv[2], 4).run(sys.argv[1])
print(open("/proc/self/status").read())
"""


def peak_mib(project: Project, stage: str, precision: str = "fp16") -> float:
    printed = project.command(sys.executable, "-c", STAGE, stage, precision).stdout
    if not (found := re.search(r"VmHWM:\s*(\d+)", printed)):
        sys.exit(printed)
    return int(found[1]) / 1024


def growth(name: str, folder: Path) -> float:
    project, peaks = Project(folder), []
    for count in (COUNTS[name], 10 * COUNTS[name]):
        project.configure(models={"net": MAKERS[name](folder / f"data/{count}", count)})
        project.stage("probe") if peaks else project.until("build")
        peaks.append([peak_mib(project, stage) for stage in STAGES])
    pairs = list(zip(STAGES, *peaks, strict=True))
    print(f"{name}:", "; ".join(f"{s} {a:.0f} to {b:.0f} MiB" for s, a, b in pairs), flush=True)
    return max(many / few for _, few, many in pairs)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        most = max(growth(name, Path(scratch, name)) for name in sys.argv[1:] or COUNTS)
    print(f"At most {most:.2f} times.")
    sys.exit(most > 1.5)
