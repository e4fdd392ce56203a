"""For a model with `call`: put each of its graphs through the stages of an ordinary model.

They are the models of a project of their own, which stays from run to run. So a graph whose content
has not changed is not built again.
"""

import io
import os
import shutil
from contextlib import chdir
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from trtforge.compiler.graph import files
from trtforge.core.config.fields import Settings
from trtforge.core.errors import TrtforgeError
from trtforge.core.records.call import MODULES, RECORDED, CallProgram
from trtforge.core.records.lowered import graph_folder
from trtforge.core.resources import JOBS
from trtforge.core.stored import copy_files, write_atomically
from trtforge.evaluate.calls.records import GRAPH
from trtforge.evaluate.validate.rebuilt import REBUILT, REPAIRED_GRAPH, shipped_engine
from trtforge.evaluate.validate.verdict import Validation
from trtforge.project.api.child import run_pipeline
from trtforge.project.cell import Cell
from trtforge.project.declared.engines import SEARCH
from trtforge.project.generated import generated_files
from trtforge.project.layout import DVC_YAML, MODULE_PROJECTS, PARAMS
from trtforge.report.package.cpu_graph import write_cpu_graph
from trtforge.runtime.checks.self_check import SelfCheck


class ModulesSettings(Settings):
    """The blocks of `params.yaml` that the modules are built with."""

    params: dict[str, Any]
    accuracy: dict[str, float]
    machine: Any
    """Only so that another runtime or GPU reruns the stage."""


def run(settings: ModulesSettings, model: str, *, export: Path, out: Path) -> None:
    """Write each graph's engine and verdict at each precision, and its graph for the CPU."""
    program, folder = CallProgram.load(export), (MODULE_PROJECTS / model).resolve()
    _write_project(settings, program, Path(os.path.relpath(export.resolve(), folder)), folder)
    try:
        run_pipeline(folder, int(os.environ.get(JOBS, 0)), quiet=False, last="validate")
    except TrtforgeError as error:
        way_out = "To leave a module out, name it under `keep_in_pytorch`."
        raise type(error)("a module's graph cannot be built.", str(error), way_out) from error
    program.save(out)
    with chdir(folder):
        for name in program.graph_owners:
            write_cpu_graph(Cell(name).prepared, (), out / MODULES / name)
            for precision in settings.params["precisions"]:
                _gather(Cell(name, precision, 1), out / precision / name)


def _write_project(
    settings: ModulesSettings, program: CallProgram, export: Path, folder: Path
) -> None:
    models = {
        name: {
            "source": str(export / MODULES / name / files.MODEL),
            "data": str(export / MODULES / name / RECORDED),
            "accuracy": dict(settings.accuracy),
        }
        for name in program.graph_owners
    }
    YAML().dump({"models": models, "batch_sizes": [1], **settings.params}, text := io.StringIO())
    for path, content in (generated_files() | {PARAMS: text.getvalue()}).items():
        if path != DVC_YAML:
            write_atomically(folder / path, content.encode())


def _gather(cell: Cell, out: Path) -> None:
    found = Validation.load(cell.validation)
    found.save(out)
    if found.status != "passed":
        return
    copy_files(shipped_engine(cell.engine, cell.validation / REBUILT), out)
    if (cell.validation / SelfCheck.FILE).exists():
        shutil.copyfile(cell.validation / SelfCheck.FILE, out / SelfCheck.FILE)
    if found.validated_on == "emulation":
        (out / GRAPH).mkdir()
        lowered = graph_folder(SEARCH.path(cell), cell.lowered)
        copy_files(cell.validation / REPAIRED_GRAPH if found.repaired else lowered, out / GRAPH)
