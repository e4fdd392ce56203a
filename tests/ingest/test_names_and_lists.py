"""Files with a name on each line, and labels that are lists, through the dataset stage."""

import csv
import json

import numpy as np
import pytest
import served
from PIL import Image

from trtforge import TrtforgeError
from trtforge.core.samples import SampleSet
from trtforge.tasks.readers.tagged_texts import read_sentences


def classes(project, task, content):
    served.TASKS[task](project).model(task=task, classes="data/names.txt")
    (project.folder / "data/names.txt").write_bytes(content.encode())
    return project.until("dataset").read("dataset/net/dataset.json")["classes"]


def labels(project):
    main = project.until("dataset").read("dataset/net/dataset.json")["sets"][0]
    found = SampleSet(project.folder / "models/dataset/net" / main)
    return [label for _, label in sorted({each.number: each.label for each in found}.items())]


def with_table(project, headings, rows):
    with (project.folder / "data/rows.csv").open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows([headings, *rows])
    return project.model(data="data/rows.csv")


@pytest.mark.parametrize(
    ("content", "tokens"),
    [
        ("<pad>\n \na\nb\n", ["<pad>", " ", "a", "b"]),
        ("\ufeff \r\na\r\nb\r\n\r\n", [" ", "a", "b"]),
        ("<pad>  \n   \na  \nb  \n", ["<pad>", " ", "a", "b"]),
        ("<pad>\na\nb\n ", ["<pad>", "a", "b", " "]),
        ("|\na \nb\n \n", ["|", "a", "b"]),
        ("\u3000\n\u2028\n\x0c\n the\n", ["\u3000", "\u2028", "\x0c", " the"]),
        ("<blk> 0\n  1\na 2\n3 3\n", ["<blk>", " ", "a", "3"]),
        ("<pad>\n\n|\n\na\n\nb\n", ["<pad>", "|", "a", "b"]),
    ],
)
def test_each_token_keeps_its_number(project, content, tokens):
    assert classes(project, "speech-recognition", content) == tokens


def test_an_empty_line_that_could_be_a_token_is_refused(project):
    with pytest.raises(TrtforgeError, match=r"names\.txt, line 2, is blank(.|\n)*is <space>"):
        classes(project, "speech-recognition", "<pad>\n\na\nb\n")


@pytest.mark.parametrize(
    ("content", "names"),
    [
        ("a\n\nb \n \n c\nd\n\n", list("abcd")),
        ("a\n\n \nd\n", ["a", "1", " ", "d"]),
        ("a\u2028b\n\xa0\nc\x0cd\n\x85\n", ["a\u2028b", "\xa0", "c\x0cd", "\x85"]),
    ],
)
def test_the_models_size_says_whether_a_blank_line_is_a_class(project, content, names):
    assert classes(project, "segmentation", content) == names


def test_a_blank_line_is_refused_where_neither_count_is_the_models(project):
    with pytest.raises(TrtforgeError, match="line 2, is blank"):
        classes(project, "segmentation", "a\n\nb\n")


def test_a_file_of_classes_that_names_none_is_refused(project):
    with pytest.raises(TrtforgeError, match=r"names\.txt names no class"):
        classes(project, "segmentation", "\n")


@pytest.mark.parametrize(("number", "name"), [(1, "b"), (3, "c")])
def test_yolo_labels_say_whether_a_blank_line_is_a_class(project, number, name):
    served.detection(project).model(task="detection", labels="data/labels")
    (folder := project.folder / "data/labels").mkdir()
    (folder / "classes.txt").write_text("a\n\nb\nc\n")
    (folder / "00.txt").write_text(f"{number} .5 .5 .2 .2\n")
    assert [box["label"] for box in labels(project)[0]] == [name]


def test_a_rotated_tiff_has_its_boxes_on_the_upright_image(project):
    served.detection(project).model(task="detection", labels="data/labels")
    (project.folder / "data/photos/00.jpg").unlink()
    Image.new("L", (40, 100)).save(project.folder / "data/photos/00.tif", tiffinfo={274: 6})
    (project.folder / "data/labels").mkdir()
    (project.folder / "data/labels/00.txt").write_text("0 .5 .5 1 1\n")
    assert labels(project)[0][0]["box"] == [0, 0, 100, 40]


def test_several_answers_are_read_however_they_were_saved(project):
    cells = {
        "['ada', 'bo']": ["ada", "bo"],
        "['ada' 'bo']": ["ada", "bo"],
        "{'text': array(['ada', 'bo'], dtype=object), 'answer_start': array([0, 4])}": [
            "ada",
            "bo",
        ],
        "[{'text': 'ada', 'answer_start': 0}]": ["ada"],
        '{"text": "ada"}': ["ada"],
        "[]": [],
        "[1]": "[1]",
        "[sic]": "[sic]",
    }
    rows = [(served.sentence(n, 3), "ada bo [1]", cell) for n, cell in enumerate(cells)]
    served.question_answering(project).model(task="question-answering")
    with_table(project, ["question", "context", "answers"], rows)
    assert labels(project) == list(cells.values())


def test_a_list_of_one_label_is_that_class_and_a_longer_one_is_refused(project):
    served.embedding(project).model(task="classification", classes=list("abcdefgh"))
    rows = [(served.sentence(n, 5), ["hgfedcba"[n % 8]]) for n in range(16)]
    assert labels(with_table(project, ["text", "label"], rows)) == [*range(8)][::-1] * 2
    with pytest.raises(TrtforgeError, match=r"the label \['a' 'b'\] is a list of 2"):
        labels(with_table(project, ["text", "label"], [*rows, ("bo", np.array(["a", "b"]))]))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "tokens,ner_tags\n\"['Ada', '10\\xa0000', '\\xa0']\",\"['B-PER', 'O', 'O']\"\n"),
        ("a.tsv", "id\ttokens\ttags\n1\t['Ada' '10\\xa0000' '\\xa0']\t['B-PER' 'O' 'O']\n"),
        ("a.jsonl", json.dumps({"words": "['Ada' '10\xa0000' '\xa0']", "tags": ["B-PER", *"OO"]})),
        ("a.conll", "Ada B-PER\n10\xa0000 O\n\xa0 O\n"),
        ("a.tsv", "Ada\tB-PER\n10\xa0000\tO\n\xa0\tO\n"),
    ],
)
def test_a_taggers_words_are_the_same_in_every_kind_of_file(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    ((_, words, tags, _),) = read_sentences(tmp_path / name, {"PER"}, print)
    assert (words, tags) == (["Ada", "10\xa0000", "\xa0"], ["B-PER", "O", "O"])
