"""Repair, `auto`, `diagnose` and `compare` on a ranker whose order one layer spoils at int8."""

import contextlib
import json
import re

import numpy as np
import pytest
from graphs import graph, ints, normal
from task_projects import TaskProject
from tiny_tasks import WORDS, sentences, write_table
from transformers import BertTokenizer

from trtforge.cli.diagnose import diagnose
from trtforge.compiler.graph.session import Session
from trtforge.report.regressions import compare
from trtforge.report.results import Results

GAIN = np.r_[300, np.ones(31)].astype("f")


def ranker(offset=0):
    """The gain is too much for int8, and a large offset for bf16."""
    return graph(
        """(int64[batch, 16] input_ids) => (float[batch, 1] logits) {
        vectors = Gather(table, input_ids)
        mean = ReduceMean<keepdims=0>(vectors, tokens)
        first = MatMul(mean, w1)
        outlier = Mul(first, gain)
        second = MatMul(outlier, w2)
        third = MatMul(second, w3)
        lead = ReduceSum(third, tokens)
        logits = Add(lead, offset)
    }""",
        table=normal(20, 32),
        tokens=ints(1),
        w1=normal(32, 32, seed=1, scale=0.18),
        gain=GAIN,
        w2=normal(32, 32, seed=2, scale=0.18) / GAIN[:, None],
        w3=normal(32, 32, seed=3, scale=0.18),
        offset=np.float32(offset),
    )


@pytest.fixture(scope="module")
def failing(tmp_path_factory):
    project = TaskProject(tmp_path_factory.mktemp("ranker"), precisions=["int8"]).give(ranker())
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, "##s", "##ing", "##er"]
    tokenizer = BertTokenizer(vocab={token: number for number, token in enumerate(tokens)})
    tokenizer.save_pretrained(project.data / "tokenizer")
    passages = [" ".join(words) for words in sentences([5] * 320)]
    ids = tokenizer(["ada"] * 320, passages, padding="max_length", max_length=16)["input_ids"]
    scores = Session(ranker())({"input_ids": np.array(ids)})["logits"].reshape(-1, 4)
    gains = scores.argsort(1).argsort(1).ravel()
    rows = [(at // 4, "ada", passages[at], gains[at]) for at in range(320)]
    write_table(project.data / "pairs.csv", ["group", "text", "text_pair", "label"], rows)
    project.model(data="data/pairs.csv", task="ranking", tokenizer="data/tokenizer").run()
    return project


@pytest.fixture
def project(failing, tmp_path):
    return failing.copy(tmp_path)


def test_the_score_fails_a_cell_and_the_page_shows_why(failing, browser):
    row = failing.rows()["int8", 4]
    assert (row["status"], row["scores"]["ndcg"]["reference"]) == ("failed", pytest.approx(1))
    assert "ndcg drops by" in row["reason"]
    (file,) = (failing.folder / "models").rglob("validation.json")
    verdict = json.loads(file.read_text())
    with browser(failing.folder / "reports/report.html") as tab:
        for tag, kind in (("del", "lost"), ("ins", "new")):
            pieces = verdict["accuracy"]["changed_answers"][0]["diff"]
            shown = tab.locator(".diff").first.locator(tag).all_text_contents()
            assert shown == [text for each, text in pieces if each == kind] != []


def test_no_file_that_git_tracks_holds_a_sample(failing):
    changed = failing.rows()["int8", 4]["accuracy"]["changed_answers"]
    assert changed[0]["name"].endswith("of data/pairs.csv")
    holding = [
        f.name
        for f in (failing.folder / "reports").iterdir()
        if re.search(r"\bada\b", f.read_text())
    ]
    assert holding == ["report.html"]


def test_diagnose_finds_the_layer(project, capsys):
    with contextlib.chdir(project.folder):
        diagnose("net", "int8", None)
    printed = capsys.readouterr().out
    assert "ndcg drops by" in printed
    assert json.loads(printed.split("keep_16bit: ")[1]) == ["second_node"]


def test_a_limit_on_the_loss_starts_a_repair_and_compare_sees_the_difference(project, failing):
    project.model(scores={"ndcg": {"max_loss": 0.01}}).until("report", "score")
    row = project.rows()["int8", 4]
    assert row["status"] == "passed"
    assert any("Repaired" in note and "second_node" in note for note in row["notes"])
    before, now = (Results.load(each.folder / "reports") for each in (project, failing))
    now.results[0].status = "passed"
    assert any("ndcg went from" in line for line in compare(before, now, 0.05).regressions)


def test_auto_turns_down_the_recipe_that_loses_the_score(project):
    project.configure(precisions=["auto"], auto={"precisions": ["bf16"]})
    row = project.give(ranker(offset=1000)).run()["auto", 4]
    plain = next(each for each in row["trials"] if each["recipe"]["precision"] == "bf16")
    assert (row["status"], plain["fate"], "ndcg" in plain["reason"]) == (
        "passed",
        "inaccurate",
        True,
    )
