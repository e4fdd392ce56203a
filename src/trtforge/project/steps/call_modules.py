"""For a model with `call`: put each of its graphs through the stages of an ordinary model.

They are the models of a project of their own, which stays from run to run. So a graph whose content
has not changed is not built again.
"""

import io
import os
import shutil
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from trtforge.compiler.graph import files
from trtforge.core.config.fields import Settings
from trtforge.core.errors import TrtforgeError, listed
from trtforge.core.logs import log
from trtforge.core.precisions import PRECISIONS, QUANTIZED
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

OTHER_PRECISIONS = {
    "fp16": ("bf16", "tf32"),
    "bf16": ("fp16", "tf32"),
    **dict.fromkeys(QUANTIZED, ("fp16", "tf32")),
}


class ModulesSettings(Settings):
    """The blocks of `params.yaml` that the modules are built with."""

    params: dict[str, Any]
    accuracy: dict[str, float]
    machine: Any
    """Only so that another runtime or GPU reruns the stage."""


def run(settings: ModulesSettings, model: str, *, export: Path, out: Path) -> None:
    """Write each graph's engine and verdict at each precision, and its graph for the CPU."""
    program, folder = CallProgram.load(export), (MODULE_PROJECTS / model).resolve()
    project, names = _Project(folder, export.resolve(), settings.accuracy), [*program.graph_owners]
    project.build(names, settings.params)
    program.save(out)
    with chdir(folder):
        for name in names:
            write_cpu_graph(Cell(name).prepared, (), out / MODULES / name)
            for precision in settings.params["precisions"]:
                _gather(Cell(name, precision, 1), out / precision / name)
    for precision in settings.params["precisions"]:
        _widen(project, names, precision.lower(), settings.params, out / precision)


@dataclass
class _Project:
    folder: Path
    export: Path
    accuracy: dict[str, float]

    def build(self, names: list[str], params: dict[str, Any]) -> None:
        """Run the stages of these graphs, up to their validation."""
        graphs = Path(os.path.relpath(self.export, self.folder), MODULES)
        models = {
            name: {
                "source": str(graphs / name / files.MODEL),
                "data": str(graphs / name / RECORDED),
                "accuracy": dict(self.accuracy),
            }
            for name in names
        }
        YAML().dump({"models": models, "batch_sizes": [1], **params}, text := io.StringIO())
        for path, content in (generated_files() | {PARAMS: text.getvalue()}).items():
            if path != DVC_YAML:
                write_atomically(self.folder / path, content.encode())
        try:
            run_pipeline(self.folder, int(os.environ.get(JOBS, 0)), quiet=False, last="validate")
        except TrtforgeError as error:
            way_out = "To leave a module out, name it under `keep_in_pytorch`."
            raise type(error)("a module's graph cannot be built.", str(error), way_out) from error


def _widen(
    project: _Project, names: list[str], precision: str, params: dict[str, Any], out: Path
) -> None:
    """Give each graph that a cell's precision does not suit the first other one that passes.

    Some graph must pass at the cell's own precision, or the cell would not deserve its name.
    """
    verdicts = {name: Validation.load(out / name) for name in names}
    if all(found.status != "passed" for found in verdicts.values()):
        return
    left = [n for n, v in verdicts.items() if v.status == "unsupported" or v.fault == "precision"]
    for other in OTHER_PRECISIONS.get(precision, ()):
        if not left:
            return
        log.info(f"Trying {other} for {listed(left)}, which did not pass at {precision}.")
        project.build(left, _in_place_of(precision, other, params))
        with chdir(project.folder):
            for name in list(left):
                if Validation.load((cell := Cell(name, other, 1)).validation).status == "passed":
                    why = (verdicts[name].reason or "").partition("\n")[0]
                    _gather(cell, out / name, f"It is in {other}, since at {precision}: {why}")
                    left.remove(name)


def _in_place_of(precision: str, other: str, params: dict[str, Any]) -> dict[str, Any]:
    """Return the parameters for another precision, with limits no looser than the cell's."""
    validate = params.get("validate", {})
    limits, both = validate.get("tolerances", {}).get(precision, {}), (precision, other)
    defaults = {"relative_error": min(PRECISIONS[each].relative_error for each in both)}
    return params | {
        "precisions": [other],
        "validate": validate | {"tolerances": {other: defaults | limits}},
        # bf16 has fewer digits than fp16, whose repair has failed already.
        "lower": params.get("lower", {}) | ({"repair": False} if other == "bf16" else {}),
    }


def _gather(cell: Cell, out: Path, *notes: str) -> None:
    found = Validation.load(cell.validation)
    found.notes += notes
    found.save(out)
    if found.status != "passed":
        return
    copy_files(shipped_engine(cell.engine, cell.validation / REBUILT), out)
    if (cell.validation / SelfCheck.FILE).exists():
        shutil.copyfile(cell.validation / SelfCheck.FILE, out / SelfCheck.FILE)
    if found.validated_on == "emulation":
        (out / GRAPH).mkdir()
        lowered = graph_folder(SEARCH.path(cell), cell.lowered)
        copy_files(cell.validation / REPAIRED_GRAPH if found.is_repaired else lowered, out / GRAPH)
