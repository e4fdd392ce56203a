import json
import unicodedata

import numpy as np
import pytest
from graphs import convnet, graph, mlp, normal
from PIL import Image
from polygraphy.json import save_json

from trtforge import TrtforgeError
from trtforge.core.config.data import ImagePreprocess
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.core.samples import SampleSet
from trtforge.ingest.datasets.generated import PHOTOS
from trtforge.ingest.datasets.labels import number_labels
from trtforge.ingest.datasets.text import text_rows
from trtforge.tasks.modalities import image_files
from trtforge.tasks.modalities.image_files import open_image
from trtforge.tasks.modalities.images import ImageEncoder

X = normal(20, 16)
NAMES = [f"café {n}.PNG" for n in range(12)]
TABLE = "file,label\n" + "".join(f"{name},{n % 4}\n" for n, name in enumerate(NAMES))


def samples(project, *parts):
    project.until("dataset")
    folder = project.folder / "models/dataset/net"
    return [sample for part in parts or ("evaluation",) for sample in SampleSet(folder / part)]


def rows(project):
    """Those that judge a calibrated precision, and those that calibrate it."""
    judging = samples(project)[: project.read("dataset/net/dataset.json")["unseen_windows"]]
    both = judging + samples(project, "calibration")
    return sorted(sample.arrays["x"].ravel().tolist() for sample in both)


def with_images(project, names):
    for number, name in enumerate(names):
        file = project.folder / "data/my photos" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (12, 9), (number, 0, 0)).save(file, "PNG")
    return project.give(convnet()).model(data="data/my photos")


def test_calibration_and_evaluation_share_no_sample_and_lose_none(project):
    project.give(mlp(), x=X)
    assert rows(project) == sorted(X.tolist())
    assert len(samples(project, "calibration")) == 5
    assert not set(PHOTOS["calibration"]) & set(PHOTOS["evaluation"])


def test_every_container_gives_the_same_samples(project):
    data = project.give(mlp()).folder / "data"
    np.save(data / "one.npy", X)
    np.savez_compressed(data / "other name.NPZ.npz", anything=X.astype("d"))
    save_json([{"x": X[:8]}, {"x": X[8:]}], str(data / "inputs.json"))
    (project.folder / "loaders_of_rows.py").write_text(
        "import numpy as np\n"
        "def singly(): yield from np.load('data/one.npy')\n"
        "def batched(): yield {'x': np.load('data/one.npy')}, np.arange(20) % 3\n"
    )
    sources = ["data/one.npy", "data/other name.NPZ.npz", "data/inputs.json"]
    for source in [*sources, "loaders_of_rows:singly", "loaders_of_rows:batched"]:
        assert rows(project.model(data=source)) == sorted(X.tolist()), source
    assert all(s.label == int(s.name.split()[1]) % 3 for s in samples(project))


@pytest.mark.parametrize(
    ("model", "arrays", "message"),
    [
        (mlp(), {"x": X[:3]}, "too few samples: 3"),
        (mlp(), {"x": X[:, :15]}, r'input "x" is float32 \[batch, 16\].*\[20, 15\]'),
        (mlp(), {"a": X, "b": X}, 'no array for the input "x". It has "a", "b"'),
        (mlp(), {"x": X * np.nan}, "holds NaN"),
        (mlp(dtype="float16"), {"x": X * 1e6}, "too large for float16"),
        (mlp(), {"x": X.astype(object)}, "with numbers only"),
        (mlp(), {"x": X, "labels": np.arange(19)}, "19 values for 20 samples"),
        (convnet(), {"image": normal(20, 8, 8, 3)}, "transpose it"),
        (
            graph("(int32[b] x) => (int32[b] y) { y = Neg(x) }"),
            {"x": np.full(9, 2**40)},
            "cannot hold",
        ),
        (
            graph("(float[b, 16] p, float[b, 16] q) => (float[b, 16] y) { y = Add(p, q) }"),
            {"p": X, "q": X[:9]},
            "one number of samples",
        ),
    ],
)
def test_data_that_does_not_fit_is_refused(project, model, arrays, message):
    with pytest.raises(TrtforgeError, match=message):
        samples(project.give(model, **arrays))


def test_a_label_outside_the_models_classes_is_refused(project):
    with pytest.raises(TrtforgeError, match="has classes 0 to 15"):
        project.give(mlp(), x=X, labels=np.full(20, 16)).until("reference")


def test_random_data_is_flagged_and_calibrates_only_when_asked(project):
    project.configure(precisions=["int8"], dataset={"evaluation_samples": 9}).give(mlp())
    row = project.model(data="sample:random").run()["int8", 4]
    assert (row["status"], row["engine"]) == ("unsupported", None)
    assert "calibration_data: sample:random" in row["reason"]
    assert "RANDOM" in (project.folder / "reports/report.md").read_text()
    assert project.model(calibration_data="sample:random").run()["int8", 4]["engine"]


def test_subfolders_are_classes_and_stray_files_are_skipped(project):
    with_images(project, [f"{kind}/{n}.JPG" for kind in ("cat", "dog") for n in range(6)])
    for stray in ("cat/notes.txt", "cat/._0.JPG", ".DS_Store", "dog/Thumbs.db"):
        (project.folder / "data/my photos" / stray).write_text("x")
    assert {(s.name[:3], s.label) for s in samples(project)} == {("cat", 0), ("dog", 1)}
    assert "Skipped 1 file that" in " ".join(project.read("dataset/net/dataset.json")["notes"])
    project.model(classes=["bird", "Dog", "fish", "cat"])
    assert {(s.name[:3], s.label) for s in samples(project)} == {("cat", 3), ("dog", 1)}


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        "sep=;\n" + TABLE.replace(",", ";"),
        TABLE.replace(",", "\t"),
        "Photos, 2026\n\n" + TABLE.replace("file,label", "File Name, Label ") + ",\n\n",
        TABLE.replace("café", ".\\café").replace("\n", ".0\n").replace("label.0", "label"),
        unicodedata.normalize("NFD", TABLE.replace(".PNG", "")),
    ],
    ids=["clean", "bom crlf", "semicolons", "tabs", "title and blanks", "windows paths", "stems"],
)
def test_a_labels_file_as_people_save_it_gives_the_same_labels(project, text):
    with_images(project, NAMES).model(labels="data/my labels.csv")
    (project.folder / "data/my labels.csv").write_bytes(text.encode())
    found = samples(project)
    assert len(found) == 12
    assert all(sample.label == NAMES.index(sample.name) % 4 for sample in found)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TABLE.encode("cp1252"), "not UTF-8"),
        (TABLE.split("\n", 1)[1].encode(), "no field named file"),
        ((TABLE + "gone.png,1\n").encode(), 'line 14: .* no file named "gone.png"'),
        ((TABLE + f"{NAMES[0]},3\n").encode(), "two labels"),
        (TABLE.replace(",3", ",three").encode(), 'mix class numbers with names: "three"'),
        (TABLE.replace(",3", ",").encode(), "line 5: .* has no label"),
    ],
)
def test_an_ambiguous_labels_file_names_the_cause(project, content, message):
    (with_images(project, NAMES).folder / "data/my photos/labels.csv").write_bytes(content)
    with pytest.raises(TrtforgeError, match=message):
        samples(project)


def test_labels_that_the_model_does_not_know_are_not_guessed():
    classes = [["tench", "n01440764"], ["crane"], ["crane"]]
    assert number_labels(["N01440764"], classes).values == {"N01440764": 0}
    with pytest.raises(TrtforgeError, match="more than one"):
        number_labels(["crane"], classes)
    with pytest.raises(TrtforgeError, match='Did you mean "tench"'):
        number_labels(["tensh"], classes)


@pytest.mark.parametrize("typed", ["Cat", "cat.", "\uff43\uff41\uff54"])
def test_a_label_typed_another_way_is_no_new_class(typed):
    assert number_labels([typed, "dog"], [["dog"], ["cat"]]).values == {typed: 1, "dog": 0}
    with pytest.raises(TrtforgeError, match="Spell each one way"):
        number_labels([typed, "cat", "dog"], [])


def test_a_broken_or_huge_image_is_named(project, monkeypatch):
    file = with_images(project, NAMES).folder / "data/my photos" / NAMES[3]
    file.write_bytes(file.read_bytes()[:50])
    with pytest.raises(TrtforgeError, match=r"cannot read the image .*café 3"):
        samples(project)
    monkeypatch.setattr(image_files, "MAX_PIXELS", 100)
    with pytest.raises(TrtforgeError, match="12 x 9, and the limit"):
        open_image(file.with_name(NAMES[0]))


def test_every_image_mode_and_exif_rotation_gives_the_upright_pixels(tmp_path):
    grey = np.arange(48, dtype=np.uint8).reshape(6, 8) * 5
    upright = Image.fromarray(grey)
    turned = Image.Exif()
    turned[0x0112] = 6
    upright.rotate(90, expand=True).save(tmp_path / "exif.png", exif=turned)
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "16.png")
    for mode in ("L", "RGB", "RGBA", "CMYK", "P"):
        upright.convert(mode).save(tmp_path / f"{mode}.tiff")
    preprocessing = Preprocessing(
        kind="image", inputs=["x"], image=ImagePreprocess(scale=1), channels_last=True
    )
    for file in tmp_path.iterdir():
        pixels = ImageEncoder(preprocessing, tmp_path).arrays(open_image(file), 6, 8)["x"]
        np.testing.assert_array_equal(pixels[0], np.dstack([grey] * 3), file.name)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", '\ufeffLabel;Text\r\n1;"Good; very ""good"""\r\n\r\n0;bad, sadly\r\n'),
        ("a.csv", 'text,label\n"Good; very ""good""",1\n"bad, sadly",0'),
        ("a.tsv", 'sentence\tlabel\nGood; very "good"\t1\nbad, sadly\t0\n'),
        (
            "a.jsonl",
            "\ufeff"
            + json.dumps({"text": 'Good; very "good"', "label": 1})
            + '\r\n\r\n{"label": 0, "text": "bad, sadly"}',
        ),
    ],
)
def test_text_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert [row for _, row in text_rows(tmp_path / name)] == [
        {"text": 'Good; very "good"', "label": "1"},
        {"text": "bad, sadly", "label": "0"},
    ]


def test_an_unquoted_separator_is_an_error_not_a_shorter_text(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\nfine,1\nbad, sadly,0\n")
    with pytest.raises(TrtforgeError, match="line 3: it has 3 cells"):
        list(text_rows(tmp_path / "a.csv"))
