"""A table's cells are read as they were meant, whichever program wrote it."""

import csv
import json
import random

import numpy as np
import pytest

from trtforge import TrtforgeError
from trtforge.cli.predict_items import read_items
from trtforge.core.logs import log
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.ingest.datasets.text import text_rows
from trtforge.tasks import generation
from trtforge.tasks.readers.list_cells import parse_cell
from trtforge.tasks.readers.tables import read_rows

PROMPTS = [
    "Q: Who?\nA:\n", " indented", "Answer: ", "\nfirst", "one\n\ntwo", 'say "hi"', "a, b; c",
    "def f():\n\treturn 1\n", "odd\u2028breaks\x0c\x85", "Review", "[1, 2]", "['a', 'b']",
]  # fmt: skip


def written(file, content):
    file.write_bytes(content.encode())
    return file


def saved(file, headings, rows, **options):
    """As the csv module, and so pandas, writes it."""
    with file.open("w", newline="", encoding="utf-8") as stream:
        if file.suffix == ".jsonl":
            lines = (dict(zip(headings, row, strict=True)) for row in rows)
            stream.writelines(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
        else:
            delimiter = "\t" if file.suffix == ".tsv" else ","
            csv.writer(stream, delimiter=delimiter, **options).writerows([headings, *rows])
    return file


def texts(file):
    return [row["text"] for _, row in text_rows(file)]


def predicted(task, *arguments):
    preprocessing = Preprocessing(kind="text", inputs=[], task=task)
    return [item.value for item in read_items(list(map(str, arguments)), preprocessing)]


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl"])
@pytest.mark.parametrize("headings", [["prompt"], ["prompt", "id"], ["id", "prompt"]])
def test_a_prompt_is_kept_as_it_is_written(tmp_path, suffix, headings):
    rows = [[text if name == "prompt" else " 7" for name in headings] for text in PROMPTS]
    file = saved(tmp_path / f"a{suffix}", headings, rows)
    found = [row for _, row in read_rows(file, generation.COLUMNS)]
    assert [row["text"] for row in found] == PROMPTS == predicted("generation", file)
    assert {row.get("id", "7") for row in found} == {"7"}


@pytest.mark.parametrize("suffix", [".csv", ".tsv"])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_what_the_csv_module_writes_is_read_back(tmp_path, suffix, quoting):
    pieces, seeded = ["a", "b", " ", '"', ",", "\t", "\n"], random.Random(0)
    for _ in range(50):
        wanted = ["".join(seeded.sample([*seeded.choices(pieces, k=5), "x"], 6)) for _ in range(9)]
        rows = list(enumerate(wanted))
        file = saved(tmp_path / f"a{suffix}", ["label", "text"], rows, quoting=quoting)
        assert texts(file) == wanted


def test_a_line_of_a_text_file_loses_only_its_ending(tmp_path):
    file = written(tmp_path / "a.txt", "\ufeff  one \r\n\r\n \ntwo\u2028three\x0c\nfour")
    assert texts(file) == ["  one ", "two\u2028three\x0c", "four"]


@pytest.mark.parametrize(
    "content",
    [
        'label, text\n1, good\n0, " bad, sadly "\n',
        'label , text  \n1     , good  \n0     , " bad, sadly "\n',
        'label,text\n1,good\n0, " bad, sadly "\n',
    ],
)
def test_spaces_that_only_line_up_the_columns_are_no_part_of_a_text(tmp_path, content):
    assert texts(written(tmp_path / "a.csv", content)) == ["good", " bad, sadly "]


@pytest.mark.parametrize("form", ["text\tlabel", "label\ttext", "text|label"])
@pytest.mark.parametrize(
    "wanted",
    [
        ['"Great start', "fine", 'a weak end"', "last"],
        ['"Great start', "fine", "never closed"],
        ['"Great" he said', '"Wow"', "fine"],
        ['a 12" record', '"Wow"', "fine, really"],
    ],
)
def test_a_quote_in_a_tsv_file_with_no_quoting_is_part_of_its_text(tmp_path, form, wanted):
    lines = [form.replace("label", "1").replace("text", text) for text in wanted]
    assert texts(written(tmp_path / "a.tsv", "\n".join([form, *lines]))) == wanted


def test_two_quotes_do_not_join_the_cells_of_a_tsv_row(tmp_path):
    file = written(tmp_path / "a.tsv", 'text\ttext_pair\n"Hi\tthere"\n')
    assert predicted("classification", file) == [('"Hi', 'there"')]


def test_a_tsv_file_of_one_column_may_hold_commas(tmp_path):
    assert texts(written(tmp_path / "a.tsv", "text\nbad, sadly\n")) == ["bad, sadly"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", 'text\nfine\n"one\ntwo"\n', "line 3: the quote there and the one on line 4"),
        ("a.tsv", 'text\tlabel\n"a\t1\nb"\t0\n"say ""c"""\t1\n', "line 2: the quote there"),
        ("a.tsv", 'text\tlabel\n"one\ntwo"\t1\n"open\t0\n', "line 4: unexpected end"),
        ("a.csv", 'text,label\nfine,1\n"open,0\nlast,1\n', "line 3: unexpected end"),
    ],
)
def test_quotes_that_cannot_be_settled_are_refused(tmp_path, name, content, message):
    with pytest.raises(TrtforgeError, match=message):
        texts(written(tmp_path / name, content))


@pytest.mark.parametrize(
    ("content", "wanted"),
    [
        ("text\nReview\ntext\n", ["Review", "text"]),
        ("review,stars\nReview,5\n", ["Review"]),
        ("text,label\nReview,Category\nText,1\n", ["Review", "Text"]),
    ],
)
def test_a_text_that_reads_like_a_heading_is_kept(tmp_path, content, wanted):
    assert texts(written(tmp_path / "a.csv", content)) == wanted


def test_the_header_of_a_second_file_is_skipped_and_named(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "warning", (said := []).append)
    file = written(tmp_path / "a.csv", "Reviews\ntext,label\na,1\n\ufeffText,Label\nb,0\n")
    assert predicted("classification", file) == ["a", "b"]
    assert said == [f'These lines of {file} were not used: "1", "4".']


@pytest.mark.parametrize(
    "entries", [[], ["a"], ["it's", 'a "b", c', "é\n]"], ["word"] * 40, [1, -2]]
)
@pytest.mark.parametrize("write", [json.dumps, str, lambda entries: str(np.array(entries))])
def test_a_list_is_read_as_json_python_and_numpy_write_it(entries, write):
    assert parse_cell(write(entries), "here") == entries


def test_arrays_inside_a_cell_are_lists():
    cell = str(
        {"text": np.array(["a", "b"], object), "start": np.int32([4, 9]), "no": np.array([])}
    )
    assert parse_cell(cell, "here") == {"text": ["a", "b"], "start": [4, 9], "no": []}
    assert parse_cell(str(list(np.array(["a", "b"]))), "here") == ["a", "b"]
    assert parse_cell(str(np.array([{"text": "a"}, {"text": "b"}])), "here")[1] == {"text": "b"}
    with pytest.raises(TrtforgeError, match="here holds a list that NumPy shortened"):
        parse_cell(str(np.array(["a"] * 2000)), "here")


@pytest.mark.parametrize(
    "cell",
    ["[sic]", "[18-25]", "[...]", "(1, 2)", "('a' 'b')", "{x}", "[1] and [2]", "[it's]", "()"],
)
def test_prose_in_brackets_is_no_list(cell):
    assert parse_cell(cell, "here") is None


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_a_list_where_one_text_belongs_is_unwrapped_or_refused(tmp_path, suffix):
    def targets(*rows):
        file = saved(tmp_path / f"a{suffix}", ["text", "target"], rows)
        return [row["target"] for _, row in read_rows(file, generation.COLUMNS)]

    assert targets(["a", ["one"]], ["b", "two"], ["c", []]) == ["one", "two", ""]
    with pytest.raises(TrtforgeError, match="has a list as its `target`"):
        targets(["a", "one"], ["b", ["two", "2"]])
    with pytest.raises(TrtforgeError, match="has a list as its `text`"):
        targets([[{"role": "user", "content": "hi"}], "one"])


def test_a_missing_value_of_pandas_is_no_text(tmp_path):
    with pytest.raises(TrtforgeError, match="line 1, has no text"):
        texts(saved(tmp_path / "a.jsonl", ["text"], [[np.nan]]))


def test_the_command_reads_a_pair_for_any_model_that_takes_one(tmp_path):
    assert predicted("classification", '["a", "b"]', "[sic]") == [["a", "b"], "[sic]"]
    assert predicted("token-classification", "['a', 'b', 'c']") == [["a", "b", "c"]]
    assert predicted("generation", '["a", "b"]') == ['["a", "b"]']
    table = saved(tmp_path / "a.csv", ["question", "text"], [["Who?", " Ada. "]])
    assert predicted("question-answering", table) == [("Who?", " Ada. ")]
    with pytest.raises(TrtforgeError, match="is a file, and texts are not read from"):
        predicted("classification", written(tmp_path / "a.json", "[]"))


def test_a_long_cell_leaves_the_csv_modules_limit_as_it_was(tmp_path):
    rows = text_rows(saved(tmp_path / "a.csv", ["text"], [["a" * 200_000], ["b"]]))
    assert len(next(rows)[1]["text"]) == 200_000
    assert csv.field_size_limit() < 200_000
