"""`trtforge predict --draw`, and answers that are images as JSON."""

import base64
import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image
from served import BUNDLE, like, packaged, photo, scored

from trtforge import Predictor, TrtforgeError
from trtforge.cli.predict import predict
from trtforge.tasks.json_answers import to_json
from trtforge.tasks.modalities.drawing import colour


def decoded(entry):
    """As the documentation tells a client to."""
    file = io.BytesIO(base64.b64decode(entry.get("png") or entry["npy"]))
    return np.reshape(Image.open(file) if "png" in entry else np.load(file), entry["shape"])


@pytest.fixture
def run(tmp_path_factory, capsys):
    def predicted(task, *items, **options):
        bundle = packaged(tmp_path_factory, task) / BUNDLE
        capsys.readouterr()
        predict(str(bundle), list(map(str, items)), 2, True, "cpu", **options)
        return json.loads(capsys.readouterr().out)["predictions"]

    return predicted


@pytest.fixture
def file(tmp_path):
    photo(0, (700, 400)).save(tmp_path / "street.png")
    return tmp_path / "street.png"


@pytest.mark.parametrize(
    ("dtype", "shape", "kind"),
    [
        ("uint8", (5, 7, 3), "png"), ("uint8", (5, 7, 1), "png"), ("uint16", (5, 7), "png"),
        ("uint8", (5, 7, 2), "npy"), ("float32", (5, 7), "npy"),
    ],
)  # fmt: skip
def test_an_array_in_json_comes_back_exactly(dtype, shape, kind):
    array = np.random.default_rng(0).uniform(0, 255 if dtype == "uint8" else 6e4, shape)
    entry = json.loads(to_json(array := array.astype(dtype)))
    assert entry.keys() == {"shape", "dtype", kind} and entry["dtype"] == dtype
    np.testing.assert_array_equal(decoded(entry), array, strict=True)


def test_a_mask_is_an_array_that_is_compact_in_json_and_drawn(run, file, tmp_path_factory):
    with Predictor.load(packaged(tmp_path_factory, "segmentation") / BUNDLE, device="cpu") as own:
        (mask,) = own([file])
    (found,) = run("segmentation", file, draw=file.parent / "out")
    np.testing.assert_array_equal(decoded(found["answer"]), mask, strict=True)
    assert len(json.dumps(found)) < mask.size / 10
    tints = np.array([colour(number) for number in range(4)])[mask]
    wanted = 0.45 * np.asarray(Image.open(file)) + 0.55 * tints
    np.testing.assert_allclose(Image.open(found["picture"]), wanted, atol=1)


def test_a_box_is_drawn_where_the_answer_has_it(run, file):
    (found,) = run("detection", file, draw=file.parent / "out")
    best, picture = found["answer"][0], Image.open(found["picture"])
    corner = int(best["box"][2]) - 1, int(best["box"][3]) - 1
    assert picture.size == (700, 400)
    assert picture.getpixel(corner) == colour("abc".index(best["label"]))


def test_classes_are_written_under_the_image(run, file):
    (found,) = run("classification", file, draw=file.parent / "out")
    pixels = np.asarray(Image.open(found["picture"]))
    np.testing.assert_array_equal(pixels[:400], Image.open(file))
    assert pixels[400:].min() < 50 < np.median(pixels[400:])


def test_no_picture_replaces_another_or_a_file_of_the_users(run, file, tmp_path):
    twin, out = shutil.copy(file, tmp_path / "Street.jpg"), tmp_path / "out"
    for _ in range(2):
        run("classification", file, twin, draw=out)
    assert sorted(each.name for each in out.iterdir()) == ["Street-2.png", "street.png"]
    for item, folder in ((file, tmp_path), (out / "street.png", out)):
        with pytest.raises(TrtforgeError, match=r"would replace .*street\.png"):
            run("classification", item, draw=folder)
    shutil.copy(file, out / "street.png")
    with pytest.raises(TrtforgeError, match="would replace"):
        run("classification", file, draw=out)


@pytest.mark.parametrize("task", ["depth", "image-to-image"])
def test_an_answer_from_tiles_is_the_one_that_validation_scored(
    run, task, tmp_path_factory, tmp_path
):
    files, expected = scored(packaged(tmp_path_factory, task))
    found = run(task, *files[:4], draw=tmp_path)
    assert [decoded(each["answer"]) for each in found] == like(expected[:4])
    assert Image.open(found[0]["picture"]).size[::-1] == expected[0].shape[:2]
