import json

import independent
import numpy as np
import pytest
import tokenizers
from planting import assert_parts_at, squash, unmask_padding
from task_projects import assert_ruined, fixtures
from tiny_tasks import TAGS, sentences

from trtforge.core.config.data import Range
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.tasks import task_class

example, project = fixtures("entities")


def tagged(project):
    blocks = (project.data / "sentences.conll").read_text().strip().split("\n\n")
    return [[line.split("\t")[1:] for line in block.split("\n")[1:]] for block in blocks]


def test_the_score_is_that_of_transformers_and_seqeval(example):
    assert example.reported == example.independent(independent.entities)


def test_tags_that_slip_by_a_token_fail(example):
    def slipped(outputs, feed):
        outputs["logits"] = np.roll(outputs["logits"], 1, 1)

    accuracy = example.judged(slipped)
    assert_ruined(accuracy, "f1")
    assert {"lost", "new"} <= {kind for kind, _ in accuracy.changed_answers[0].diff}


def test_padding_may_hold_anything_finite(example):
    def spoilt(outputs, feed):
        outputs["logits"][feed["attention_mask"] == 0] = 1000

    assert example.judged(spoilt).problems == []


@pytest.mark.parametrize("kind", ["SentencePieceBPETokenizer", "ByteLevelBPETokenizer"])
def test_a_words_first_token_is_the_one_that_training_labels(tmp_path, kind):
    """Before "xb" and "b", the space is a token of its own."""
    tokenizer = getattr(tokenizers, kind)(add_prefix_space=True)
    tokenizer.train_from_iterator(["ax ab ax ab"] * 3, show_progress=False)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    words = ["b", "ax", "xb", "abx", "b"]
    preprocessing = Preprocessing(
        kind="text", inputs=["input_ids"], sizes=[Range(min=1, opt=8, max=64)]
    )
    (window,) = task_class("token-classification")(preprocessing, tmp_path).encode(words, print)
    theirs = tokenizer.encode(words, is_pretokenized=True)
    assert window.arrays["input_ids"].tolist() == [theirs.ids]
    assert [word[0] for word in window.about["words"]] == list(map(theirs.word_ids.index, range(5)))


def conll_2003(rows):
    blocks = ("".join(f"{word} NN B-NP {tag}\r\n" for word, tag in each) for each in rows)
    return "\ufeff-DOCSTART- -X- -X- O\r\n\r\n" + "\r\n\r\n".join(blocks)


def numbered_json(rows):
    lines = ({"tokens": [w for w, _ in s], "ner_tags": [TAGS.index(t) for _, t in s]} for s in rows)
    return "\n".join(map(json.dumps, lines))


@pytest.mark.parametrize(("name", "write"), [("eng.testb", conll_2003), ("a.jsonl", numbered_json)])
def test_files_as_people_keep_them(project, example, name, write):
    (project.data / name).write_bytes(write(tagged(project)).encode())
    assert project.scores(data=f"data/{name}") == pytest.approx(example.reported)


def test_a_long_text_is_tagged_to_its_end(project):
    texts = sentences([900, 5, 6])
    (project.data / "long.jsonl").write_text("\n".join(json.dumps({"tokens": t}) for t in texts))
    found = project.reread(data="data/long.jsonl").answers()[0]
    assert "was run in windows, in 1 sample" in project.notes
    places = [place for each in found for place in (each["start"], each["end"])]
    assert places == sorted(places)
    assert np.diff([0, *places, len(" ".join(texts[0]))]).max() < 150


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ada B-PER\nmet O\n\nbo B-PER\nleft\n", 'line 5: "left" is not a word with its tag'),
        ("ada B-GENE\n\nbo O\n", "has the entities .*GENE.*, and the model finds"),
    ],
)
def test_a_bad_file_is_named(project, text, message):
    (project.data / "sentences.conll").write_text(text)
    project.refuses(f"sentences.conll.*{message}")


def test_unmasked_padding_parts_it_from_its_library(project, monkeypatch):
    unmask_padding(monkeypatch)
    assert_parts_at(project, "padding")


def test_a_wrong_activation_parts_it_from_its_library(project, monkeypatch):
    monkeypatch.setattr("trtforge.tasks.token_classification.softmax", squash)
    assert_parts_at(project, "activation")
