"""What the benchmarks share: the test suite's way of making and running a project."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from graphs import graph, mlp, normal
from projects import QUICK, Project, command, new_dvc_project

__all__ = ["QUICK", "Project", "command", "graph", "mlp", "new_dvc_project", "normal"]
