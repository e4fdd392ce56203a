"""A range of lengths that starts below the shortest text that a tokenizer can give."""

import pytest
from projects import Project
from served import LOOSE, TASKS
from tiny_generators import tokenizer

from trtforge import TrtforgeError
from trtforge.compiler.graph import files
from trtforge.compiler.graph.session import Session
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.core.samples import SampleSet
from trtforge.project import Cell
from trtforge.project.steps.validate import open_validator
from trtforge.tasks.modalities.texts import TextEncoder


def texts(folder, task, lengths):
    project = TASKS[task](Project(folder))
    return project.model(task=task, accuracy=LOOSE, shapes={"length": lengths})


@pytest.mark.parametrize("least", [1, 2, 5])
@pytest.mark.parametrize(
    "task", ["embedding", "ranking", "token-classification", "question-answering"]
)
def test_it_is_validated_at_its_least_length(tmp_path, task, least):
    row = texts(tmp_path, task, [least, 32, 64]).run()["fp16", 4]
    assert row["status"] == "passed", row["reason"]
    shortest = SampleSet(tmp_path / "models/dataset/net/min")
    assert {each.arrays["input_ids"].shape for each in shortest} == {(1, least)}


def test_a_fault_at_a_length_that_holds_no_answer_fails(tmp_path, monkeypatch):
    project = texts(tmp_path, "token-classification", [1, 32, 64]).until("reference")
    monkeypatch.chdir(tmp_path)
    cell = Cell("net", "fp16", 4)
    session = Session(files.load(cell.prepared / files.MODEL))

    def infer(feed):
        logits = session(feed)["logits"]
        return {"logits": -logits if logits.shape[1] == 1 else logits}

    folders = (project.folder / each for each in (cell.dataset, cell.prepared, cell.reference))
    (problem,) = open_validator(cell.settings("validate"), 4, *folders).judge(infer).problems
    assert problem.startswith("At the min shape")


def test_a_text_with_no_tokens_gets_no_answer(tmp_path):
    tokenizer().save_pretrained(tmp_path)
    encoder = TextEncoder(Preprocessing(kind="text", inputs=["input_ids"]), tmp_path)
    with pytest.raises(TrtforgeError, match="no tokens"):
        encoder.cut("", None, 8, print)


def test_a_limit_that_holds_no_text_is_refused(tmp_path):
    with pytest.raises(TrtforgeError, match="leaves no room for the text"):
        texts(tmp_path, "token-classification", [1, 2, 2]).until("dataset")
