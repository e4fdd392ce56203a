"""Projects for tests: run through real DVC, or stage by stage in this process, which is quicker."""

import contextlib
import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
from ruamel.yaml import YAML

from trtforge.project import Cell
from trtforge.project.declared import PIPELINE
from trtforge.project.params.load import load_params
from trtforge.project.run.jobs import plan

ROOT = Path(__file__).parents[1]
BUILT = {"precisions": ["fp32"], "package": {"allow_emulated": True}}
NO_REPAIR = {"repair": False}
"""As `lower`, for a test whose point is a 16-bit cell that fails."""
QUICK = {"warmup_ms": 0, "duration_s": 0, "iterations": 2}


class Project:
    def __init__(self, folder, **params):
        self.folder = Path(folder)
        (self.folder / "data").mkdir(parents=True, exist_ok=True)
        model = {"source": "data/net.onnx", "data": "data/samples.npz"}
        self.params = {"models": {"net": model}, "precisions": ["fp16"], "batch_sizes": [4]}
        self.configure(**{"benchmark": QUICK, **params})

    def configure(self, **params):
        self.params |= params
        YAML().dump(json.loads(json.dumps(self.params)), self.folder / "params.yaml")
        return self

    def model(self, **keys):
        self.params["models"]["net"] |= keys
        return self.configure()

    def give(self, model=None, **arrays):
        if model is not None:
            onnx.save(model, self.folder / "data/net.onnx")
        if arrays:
            np.savez(self.folder / "data/samples.npz", **arrays)
        return self

    def stage(self, name, *cell):
        with contextlib.chdir(self.folder):
            runpy.run_path(str(ROOT / f"stages/{name}.py"))["main"](Cell(*cell))

    def until(self, last, first="export"):
        """The probe, then in this process every stage that is declared from `first` to `last`."""
        self.stage("probe")
        names = list(PIPELINE)
        for job in plan(PIPELINE, load_params(self.folder / "params.yaml")):
            if names.index(first) <= names.index(job.stage.name) <= names.index(last):
                self.stage(job.stage.name, job.cell.model, job.cell.precision, job.cell.batch)
        return self

    def run(self):
        """Every stage up to the report. Returns the rows by precision and batch size."""
        return self.until("report").rows()

    def rows(self):
        return {(row["precision"], row["batch"]): row for row in self.results()["results"]}

    def results(self):
        return json.loads((self.folder / "reports/results.json").read_text())

    def read(self, path):
        return json.loads((self.folder / "models" / path).read_text())

    def command(self, *words, **environment):
        return command(*words, cwd=self.folder, **environment)

    def repro(self, *flags, **environment):
        """The names of the stages that really ran."""
        done = self.command("dvc", "repro", *flags, **environment)
        assert done.returncode == 0, done.stdout
        return stages_run(done.stdout)

    def fast(self, *flags, **environment):
        """The same for `trtforge run`, which does not list the probe."""
        done = self.command("trtforge", "run", *flags, **environment)
        assert done.returncode == 0, done.stdout
        return stages_run(done.stdout)

    def start(self, *words, **environment):
        return start(*words, cwd=self.folder, **environment)


def stages_run(printed):
    return set(re.findall(r"Running stage '(.+?)'", printed))


def start(*words, cwd=None, **environment):
    return subprocess.Popen(
        list(map(str, words)),
        cwd=cwd,
        env=environment_with(**environment),
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )


def new_dvc_project(folder, **params):
    done = command("trtforge", "init", folder)
    assert done.returncode == 0, done.stdout
    return Project(folder, **params)


def environment_with(**changes):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    if changes.get("PYTHONPATH") and "PYTHONPATH" in os.environ:
        changes["PYTHONPATH"] += f":{os.environ['PYTHONPATH']}"
    return os.environ | {"PATH": path, "DVC_NO_ANALYTICS": "1"} | changes


def command(*words, cwd=None, **environment):
    return subprocess.run(
        list(map(str, words)),
        cwd=cwd,
        env=environment_with(**environment),
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
