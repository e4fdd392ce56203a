"""The paths in a project that belong to no one stage."""

import os
from pathlib import Path

PARAMS = Path("params.yaml")
DVC_YAML = Path("dvc.yaml")
SCRIPTS = Path("stages")
MODELS = Path("models")
KEYS = MODELS / "keys"
RESULTS = MODELS / "results"
PACKAGE = MODELS / "package"
KEPT = MODELS / "kept"
MODULE_PROJECTS = MODELS / "modules"
SCRATCH = MODELS / ".scratch"
REPORTS = Path("reports")
STALE = REPORTS / "stale"
HISTORY = REPORTS / "history.csv"
# results.json is last, because its presence says that the others are whole.
REPORT_FILES = (
    "report.html", "report.md", "results.csv", "metrics.json", "junit.xml", "results.json",
)  # fmt: skip


def scratch() -> Path:
    """Return this process's own temporary folder, on the same disk as the artifacts."""
    folder = SCRATCH.resolve() / str(os.getpid())
    folder.mkdir(parents=True, exist_ok=True)
    return folder
