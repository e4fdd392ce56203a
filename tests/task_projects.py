"""A project for one task's tests: its block from the examples page, run with a small model."""

import contextlib
import copy
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from projects import ROOT, Project
from ruamel.yaml import YAML

from trtforge import TrtforgeError
from trtforge.compiler.graph import files
from trtforge.compiler.graph.session import Session
from trtforge.evaluate.validate.answers import answers, score_answers
from trtforge.project import Cell
from trtforge.project.steps.validate import open_validator

BLOCKS = re.findall(r"```yaml\n(models:.*?)```", (ROOT / "docs/examples.md").read_text(), re.DOTALL)
EXAMPLES = {
    name: model
    for block in BLOCKS
    for name, model in YAML(typ="safe").load(block)["models"].items()
}


class TaskProject(Project):
    @classmethod
    def example(cls, name, folder):
        """Every stage has run, and fp16 has passed."""
        from tiny_tasks import MAKERS

        project = cls(folder, batch_sizes=[2], package={"allow_emulated": True})
        with contextlib.chdir(folder):
            source = MAKERS[name](Path("data"))["source"]
        project.configure(models={"net": EXAMPLES[name] | {"source": source}}).until("package")
        assert (folder / "models/package/bundles/net_batch_2/model.engine").exists()
        return project

    def copy(self, folder):
        return type(self)(
            shutil.copytree(self.folder, folder / "copy"), **copy.deepcopy(self.params)
        )

    @property
    def data(self):
        return self.folder / "data"

    @property
    def reported(self):
        """The reference's scores, as the report has them."""
        return {name: each["reference"] for name, each in self.rows()["fp16", 2]["scores"].items()}

    @property
    def notes(self):
        return " ".join(self.read("dataset/net/dataset.json")["notes"])

    def independent(self, score):
        model = self.params["models"]["net"]
        paths = [self.folder / model[key] for key in ("data", "labels") if key in model]
        found = score(self.folder / model["source"].removeprefix("hf:"), *paths)
        assert all(0.05 < value < 0.99 for value in found.values())
        return pytest.approx(found, abs=1e-4)

    def reread(self, **keys):
        """The data and the reference's outputs, with no new engine."""
        self.model(**keys).until("dataset", "dataset").stage("reference", "net")
        return self

    def refuses(self, message, **keys):
        with pytest.raises(TrtforgeError, match=message):
            self.model(**keys).until("dataset", "dataset")

    def scores(self, **keys):
        """The reference's, once the data is read again."""
        task, outputs, inputs = self.reread(**keys)._sets()
        scored = score_answers(task, outputs, outputs, inputs)
        return {name: score.reference for name, score in scored.scores.items()}

    def answers(self):
        """The reference's, in the order of the data."""
        task, outputs, _ = self._sets()
        found = sorted(answers(task, outputs), key=lambda pair: pair[0].number)
        return [task.plain(answer) for _, answer in found]

    def judged(self, fault):
        """What validation finds if `fault(outputs, feed)` changes the fp32 graph's outputs."""
        session = Session(files.load(self.folder / "models/prepared/net" / files.MODEL))

        def infer(feed):
            outputs = {name: np.array(array) for name, array in session(feed).items()}
            fault(outputs, feed)
            return outputs

        validator = self._validator()
        with contextlib.chdir(self.folder):
            return validator.judge(infer)

    def _validator(self):
        cell = Cell("net", "fp16", 2)
        folders = (self.folder / each for each in (cell.dataset, cell.prepared, cell.reference))
        with contextlib.chdir(self.folder):
            return open_validator(cell.settings("validate"), 2, *folders)

    def _sets(self):
        validator = self._validator()
        main = validator.info.dataset.sets[0]
        return validator.task, validator.inputs(main, validator.reference), validator.inputs(main)


def fixtures(name):
    """A module's `example`, which tests only read, and `project`, which is a copy to change."""

    @pytest.fixture(scope="module")
    def example(tmp_path_factory):
        return TaskProject.example(name, tmp_path_factory.mktemp(name))

    @pytest.fixture
    def project(example, tmp_path):
        return example.copy(tmp_path)

    return example, project


def assert_ruined(accuracy, score):
    """The failed cell keeps its score, names it, and shows what changed."""
    assert accuracy.scores[score].interval[0] > 0.01
    assert any(problem.startswith(f"{score} ") for problem in accuracy.problems), accuracy.problems
    assert accuracy.changed_answers
