"""Every form of an item gives the same answer."""

import io

import numpy as np
import pytest
import soundfile
from graphs import mlp, normal
from PIL import Image
from served import BUNDLE, LOOSE, like, packaged

from trtforge import Predictor, TrtforgeError
from trtforge.runtime.manifest import Manifest
from trtforge.serve.bundle import read_preprocessing
from trtforge.tasks.modalities.audio import open_audio
from trtforge.tasks.modalities.image_files import image_size, open_image

GREY = np.arange(48, dtype=np.uint8).reshape(6, 8) * 5
# For each EXIF orientation, what turns an upright image into the one that is stored.
STORED = {
    2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE", 6: "ROTATE_90",
    7: "TRANSVERSE", 8: "ROTATE_270",
}  # fmt: skip


def forms(file):
    content = file.read_bytes()
    return [file, content, Image.open(file), Image.open(io.BytesIO(content))]


def save_rotated(picture, file, orientation, **options):
    (exif := Image.Exif())[0x0112] = orientation
    picture.transpose(Image.Transpose[STORED[orientation]]).save(file, exif=exif, **options)
    return file


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("a.png", GREY.astype("u2") * 257),
        ("a.pgm", GREY.astype("u2") * 257),
        ("a.tif", (GREY.astype("u2") * 257).astype(">u2")),
        ("a.tif", GREY.astype("f") / 255),
        ("a.tif", GREY.astype("i4")),
        ("a.png", np.dstack([GREY] * 4)),
    ],
)
def test_an_image_has_the_same_pixels_and_notes_in_every_form(tmp_path, name, pixels):
    Image.fromarray(pixels).save(tmp_path / name)
    notes = []
    for form in forms(tmp_path / name):
        np.testing.assert_array_equal(open_image(form, notes.append).convert("L"), GREY)
    assert notes == notes[:1] * 4 != []


def test_an_image_that_is_refused_is_refused_in_every_form(tmp_path):
    Image.fromarray(GREY.astype("u2")).save(tmp_path / "dark.png")
    for form in forms(tmp_path / "dark.png"):
        with pytest.raises(TrtforgeError, match="nearly black"):
            open_image(form)


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "RGBA"])
@pytest.mark.parametrize(
    ("name", "options"),
    [("a.tif", {}), ("a.tif", {"compression": "tiff_lzw"}), ("a.png", {})],
)
def test_a_rotated_image_is_turned_once_in_every_form(tmp_path, mode, name, options):
    for orientation in STORED:
        picture = Image.fromarray(GREY).convert(mode)
        file = save_rotated(picture, tmp_path / name, orientation, **options)
        assert image_size(file) == image_size(Image.open(file)) == (8, 6)
        for form in forms(file):
            np.testing.assert_array_equal(open_image(form).convert("L"), GREY)


def test_a_stream_gives_a_rotated_pillow_image_the_answer_of_its_file(tmp_path_factory, tmp_path):
    files = [
        save_rotated(Image.fromarray(GREY), tmp_path / "a.tif", 6),
        save_rotated(Image.fromarray(GREY.astype("u2") * 257), tmp_path / "b.tif", 8),
        save_rotated(Image.fromarray(GREY), tmp_path / "c.png", 6),
    ]
    bundle = packaged(tmp_path_factory, "segmentation") / BUNDLE
    with Predictor.load(bundle, device="cpu") as loaded:
        assert list(loaded.stream(map(Image.open, files))) == like(loaded([GREY] * 3))


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif"])
def test_a_pillow_image_that_was_closed_is_not_called_damaged(tmp_path, suffix):
    Image.fromarray(GREY).save(file := tmp_path / f"a.{suffix}")
    with Image.open(file) as left, file.open("rb") as stream:
        of_a_stream = Image.open(stream)
    (closed := Image.open(file)).close()
    for image in (left, of_a_stream, closed):
        with pytest.raises(TrtforgeError, match="was closed before its pixels were read"):
            open_image(image)
    with Image.open(file) as read:
        read.load()
    np.testing.assert_array_equal(open_image(read), open_image(file))


def test_a_class_name_may_hold_any_white_space_but_a_line_feed(project):
    names = [f"a{space}b" for space in "\u2028\x0c\x0b\x1c"] + list("cdefghijklmn")
    project.configure(package={"allow_emulated": True}).give(mlp(), x=normal(20, 16))
    project.model(task="classification", classes=names, accuracy=LOOSE).until("package")
    bundle = project.folder / BUNDLE
    assert read_preprocessing(bundle, Manifest.load(bundle).interface).classes == names


def test_a_sound_has_the_same_samples_in_every_form(tmp_path):
    soundfile.write(file := tmp_path / "a.wav", normal(4410, 2, scale=0.1), 44_100)
    wave, rate = soundfile.read(file)
    for form in (file.read_bytes(), (wave, rate), (wave.T, rate), (wave.astype("f"), 44_100.0)):
        np.testing.assert_array_equal(*(open_audio(each, 16_000, print) for each in (form, file)))


def test_a_dict_may_name_its_two_texts_as_a_table_does(tmp_path_factory):
    items = [
        ("ada", "bo"),
        {"text": "ada", "passage": "bo"},
        {"premise": "ada", "hypothesis": "bo"},
    ]
    with Predictor.load(packaged(tmp_path_factory, "embedding") / BUNDLE, device="cpu") as loaded:
        alone, pair, *dicts = (loaded([item]) for item in ["ada", *items])
    assert alone != pair
    assert dicts == [pair, pair]
