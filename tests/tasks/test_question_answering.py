import json

import independent
import numpy as np
import pytest
from planting import assert_parts_at, squash, unmask_padding
from task_projects import assert_ruined, fixtures
from tiny_tasks import write_table

example, project = fixtures("answers")


def questions(project):
    (article,) = json.loads((project.data / "squad.json").read_text())["data"]
    return [(each["qas"][0], each["context"]) for each in article["paragraphs"]]


def test_the_scores_are_those_of_transformers_by_squads_rules(example):
    assert example.reported == example.independent(independent.answers)
    assert "was run in windows, in 1 sample" in example.notes


def test_an_answer_says_where_it_lies(example):
    for answer, (_, context) in zip(example.answers(), questions(example), strict=True):
        assert context[answer["start"] : answer["end"]] == answer["answer"] != ""


def test_spans_that_slip_fail(example):
    def slipped(outputs, feed):
        outputs["start_logits"] = np.roll(outputs["start_logits"], 3, 1)

    assert_ruined(example.judged(slipped), "f1")


def test_a_table_gives_the_same_scores(project, example):
    rows = [
        (context, asked["question"], json.dumps([f"The {a['text']}!" for a in asked["answers"]]))
        for asked, context in questions(project)
    ]
    write_table(project.data / "table.csv", ["Context", "Question", "Answers"], rows)
    assert project.scores(data="data/table.csv") == pytest.approx(example.reported)


def test_a_question_with_no_context_is_named(project):
    rows = [("ada met", "bo left", "bo"), ("old boat", "", "")]
    write_table(project.data / "table.csv", ["question", "context", "answer"], rows)
    project.refuses("line 3 of data/table.csv lacks its question or context", data="data/table.csv")


def test_unmasked_padding_parts_it_from_its_library(project, monkeypatch):
    unmask_padding(monkeypatch)
    assert_parts_at(project, "padding")


def test_a_wrong_activation_parts_it_from_its_library(project, monkeypatch):
    monkeypatch.setattr("trtforge.tasks.question_answering.softmax", squash)
    assert_parts_at(project, "activation")
