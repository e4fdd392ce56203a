"""Projects for tests: run through real DVC, or stage by stage in this process, which is quicker."""

import contextlib
import json
import os
import re
import runpy
import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np
import onnx
from ruamel.yaml import YAML

from trtforge.config.load import load_params
from trtforge.project import Cell

ROOT = Path(__file__).parents[1]
QUICK = {"warmup_ms": 0, "duration_s": 0, "iterations": 2}
PER_MODEL = ("export", "check", "dataset", "prepare", "reference")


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

    def until(self, last):
        """Run the per-model stages, without the check unless a later one needs it."""
        self.stage("probe")
        for name in PER_MODEL[: PER_MODEL.index(last) + 1]:
            if name != "check" or last != "dataset":
                for model in self.params["models"]:
                    self.stage(name, model)
        return self

    def run(self):
        """Every stage up to the report. Returns the rows by precision and batch size."""
        self.until("reference")
        params = load_params(self.folder / "params.yaml")
        for precision in params.precisions:
            self.stage("support", "", precision)
        for model, precision in product(params.models, params.precisions):
            self.stage("lower", model, precision)
            for batch, name in product(params.batch_sizes, ("build", "validate", "benchmark")):
                self.stage(name, model, precision, batch)
        for model, batch in product(params.models, params.batch_sizes):
            self.stage("baseline", model, "", batch)
        self.stage("report")
        return self.rows()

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
        return set(re.findall(r"Running stage '(.+)':", done.stdout))


def new_dvc_project(folder, **params):
    done = command("trtforge", "init", folder)
    assert done.returncode == 0, done.stdout
    return Project(folder, **params)


def environment_with(**changes):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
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
