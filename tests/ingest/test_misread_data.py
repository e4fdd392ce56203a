"""Data is read as its owner means it, or the report or an error says what became of it."""

import csv
import json
import math
import os

import numpy as np
import pytest
from graphs import convnet, graph, mlp, normal
from PIL import Image

from trtforge import TrtforgeError
from trtforge.core.samples import SampleSet
from trtforge.ingest.datasets.text import text_rows

X = normal(24, 16)
PAIR = graph("(float[b, 16] p, float[b, 16] q) => (float[b, 16] y) { y = Add(p, q) }")
KEEP_LABELS = """import json, pathlib
def keep(samples):
    pathlib.Path("seen.json").write_text(json.dumps([sample["label"] for sample in samples]))
    return 1
"""


def dataset(project):
    project.until("dataset")
    samples = list(SampleSet(project.folder / "models/dataset/net/evaluation"))
    return samples, " ".join(project.read("dataset/net/dataset.json")["notes"])


def pictures(project, names, make=lambda pixels: pixels):
    for number, name in enumerate(names):
        file = project.folder / "data/images" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(number).integers(256, size=(8, 8), dtype="u1")
        Image.fromarray(make(pixels)).save(file)
    return project.give(convnet(classes=2)).model(data="data/images")


@pytest.mark.parametrize(
    ("make", "note"),
    [
        (lambda pixels: pixels.astype("f") / 255, "taken to span 0..1"),
        (lambda pixels: pixels.astype("f"), "taken to span 0..255"),
        (lambda pixels: pixels.astype("u2") * 257, "scaled from 0..65535"),
    ],
)
def test_a_deep_tiff_is_the_same_picture_as_an_8_bit_one(project, make, note):
    names = [f"{number}.tif" for number in range(12)]
    plain, _ = dataset(pictures(project, names))
    deep, notes = dataset(pictures(project, names, make))
    assert note in notes
    for one, other in zip(plain, deep, strict=True):
        np.testing.assert_array_equal(one.arrays["image"], other.arrays["image"])


def test_an_image_on_no_known_scale_is_refused(project):
    pictures(project, [f"{n}.tif" for n in range(12)], lambda pixels: pixels.astype("f") * 9 - 1000)
    with pytest.raises(TrtforgeError, match="could be on any scale"):
        dataset(project)


@pytest.mark.parametrize("x", [X * 0, X[:1].repeat(24, 0)])
def test_samples_that_are_all_alike_prove_nothing(project, x):
    with pytest.raises(TrtforgeError, match="are all alike"):
        dataset(project.give(mlp(), x=x))


def test_copies_of_samples_are_counted(project):
    assert "Only 2 of the 18" in dataset(project.give(mlp(), x=X[:2].repeat(12, 0)))[1]


@pytest.mark.parametrize("layout", ["{split}/{label}", "{label}/{split}", "all/{split}/{label}"])
def test_the_folders_of_a_split_are_no_classes(project, layout):
    names = [
        f"{layout.format(split=split, label=label)}/{number}.png"
        for split in ("train", "val")
        for label in ("cat", "dog")
        for number in range(4)
    ]
    samples, notes = dataset(pictures(project, names))
    assert [sample.label for sample in samples] == [int("dog" in s.name) for s in samples]
    assert "are splits, not classes" in notes


def test_two_levels_that_could_each_be_the_classes_are_asked_about(project):
    names = [f"{a}/{b}/{n}.png" for a in ("day", "night") for b in ("cat", "dog") for n in range(4)]
    with pytest.raises(TrtforgeError, match="the classes could be"):
        dataset(pictures(project, names))
    samples, _ = dataset(project.model(classes=["dog", "cat"]))
    assert [sample.label for sample in samples] == [int("cat" in s.name) for s in samples]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"preprocess": {"mean": 0.5}}, "`preprocess` is for images"),
        ({"labels": "data/samples.npz"}, "`labels` goes with a folder of images"),
    ],
)
def test_a_key_that_would_not_be_applied_is_refused(project, keys, message):
    with pytest.raises(TrtforgeError, match=message):
        dataset(project.give(mlp(), x=X).model(**keys))


def test_what_goes_unused_is_named(project):
    project.configure(dataset={"evaluation_samples": 137}).give(mlp(), x=X, weights=X[:, 0])
    samples, notes = dataset(project)
    assert len(samples) == 24
    assert "evaluation_samples is 137, and the data has only 24" in notes
    assert '"weights"' in notes


def test_one_sample_is_too_few(project):
    with pytest.raises(TrtforgeError, match="1 is too few"):
        dataset(project.configure(dataset={"evaluation_samples": 1}).give(mlp(), x=X))


def test_inputs_with_different_numbers_of_samples_are_refused(project):
    with pytest.raises(TrtforgeError, match="one number of samples"):
        dataset(project.give(PAIR, p=X, q=X[:23]))


@pytest.mark.parametrize(
    "labels", [X[:, 0].round(3).astype("d"), np.array([f"my secret {n}" for n in range(24)])]
)
def test_labels_reach_a_metric_as_written_and_never_a_bundle(project, labels):
    (project.folder / "keeping.py").write_text(KEEP_LABELS)
    project.configure(package={"allow_emulated": True}).give(mlp(), x=X, labels=labels)
    project.model(task="other", metric="keeping:keep").until("package")
    seen = json.loads((project.folder / "seen.json").read_text())
    assert seen == [labels[sample.number] for sample in dataset(project)[0]]
    shipped = [file for file in (project.folder / "models/package").rglob("*") if file.is_file()]
    assert "bundle.json" in [file.name for file in shipped]
    assert [f.name for f in shipped if b"secret" in f.read_bytes() or f.name == "labels.txt"] == []


def test_the_checksum_of_the_samples_follows_their_values(project):
    def checksum(x, labels):
        dataset(project.give(mlp(), x=x, labels=labels))
        return project.read("dataset/net/dataset.json")["samples_sha256"]

    labels = np.arange(24) % 3
    assert checksum(X, labels) == checksum(X, labels)
    assert len({checksum(X, labels), checksum(X + 1, labels), checksum(X, labels[::-1])}) == 3


def test_an_endless_loader_is_read_only_as_far_as_needed(project):
    (project.folder / "endless.py").write_text(
        "import itertools, numpy\n"
        "def rows():\n"
        "    for number in itertools.count():\n"
        "        assert number < 1000\n"
        "        yield numpy.full(16, number, 'f')\n"
    )
    project.configure(dataset={"evaluation_samples": 24}).give(mlp()).model(data="endless:rows")
    samples, notes = dataset(project)
    assert (len(samples), "Only the first 256 samples" in notes) == (24, True)


@pytest.mark.parametrize("axis", ["batch_size", "dim_0", "?"])
@pytest.mark.parametrize("rows", [(), (1,), (3,), (4,)])
def test_a_loaders_fixed_size_setting_is_not_taken_for_samples(project, rows, axis):
    (project.folder / "voice.py").write_text(
        "import numpy\n"
        "def feeds():\n"
        "    for number in range(12):\n"
        f"        yield {{'x': numpy.full({(*rows, 5)}, number, 'f'), 'scales': [1.0, 2.0, 4.0]}}\n"
    )
    text = f"""(float[{axis}, 5] x, float[3] scales) => (float[{axis}, 5] y) {{
        gain = ReduceSum(scales) y = Mul(x, gain) }}"""
    samples, _ = dataset(project.give(graph(text)).model(data="voice:feeds"))
    assert len(samples) == 12 * math.prod(rows)
    assert {tuple(sample.arrays["scales"]) for sample in samples} == {(1, 2, 4)}


def test_a_long_strip_is_not_enlarged_whole(project, monkeypatch):
    pictures(project, [f"{n}.png" for n in range(12)], lambda p: np.resize(p, (1, 20_000)))
    sizes, resize = [], Image.Image.resize
    monkeypatch.setattr(
        Image.Image, "resize", lambda self, size, *a: sizes.append(size) or resize(self, size, *a)
    )
    dataset(project)
    assert 0 < max(width for width, _ in sizes) <= 64 * 8


def test_a_name_that_is_not_utf8_is_shown_with_its_byte(project):
    names = [os.fsdecode(b"caf\xe9 %d.png" % number) for number in range(12)]
    assert pictures(project, names).run()["fp16", 4]["status"] == "passed"
    assert dataset(project)[0][0].name.startswith("caf\\xe9 ")


def test_a_row_of_twenty_megabytes_is_read(tmp_path):
    with (tmp_path / "texts.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["text"], ["word " * 4_000_000], ["short"]])
    assert [len(row["text"]) for _, row in text_rows(tmp_path / "texts.csv")][1:] == [5]
