"""What an item costs follows its size, and serving leaves the caller's process as it was."""

import io
import json
import sys
import tracemalloc

import numpy as np
import pytest
import soundfile
import torch
from graphs import normal
from PIL import Image
from projects import command
from served import BUNDLE, packaged, scored, sentence

from trtforge import Predictor, TrtforgeError
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.serve.bundle import open_task
from trtforge.serve.jpeg_files import plain_jpeg
from trtforge.tasks.modalities import decoded_size as expansion
from trtforge.tasks.modalities.audio import open_audio
from trtforge.tasks.modalities.image_files import open_image

STATE = """import csv, gc, json, logging, os, random, signal, sys, warnings
import numpy as np
from PIL import Image, ImageFile

def state():
    return {
        "pillow": (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES),
        "csv": csv.field_size_limit(),
        "environment": dict(os.environ),
        "warnings": list(warnings.filters),
        "logging": (logging.root.level, list(logging.root.handlers)),
        "signals": list(map(signal.getsignal, signal.valid_signals())),
        "collector": (gc.isenabled(), gc.get_threshold()),
        "random": (random.getstate(), np.random.get_state()[1].tolist()),
        "numpy": (np.geterr(), np.get_printoptions()),
        "python": (list(sys.path), sys.getrecursionlimit(), sys.getswitchinterval(), os.getcwd()),
    }

before = state()
import trtforge
for bundle, items in json.loads(sys.argv[1]):
    with trtforge.Predictor.load(bundle, device="cpu") as predictor:
        assert len(predictor(items)) == len(items)
    trtforge.Engine.load(bundle, device="cpu").close()
print("changed:", [name for name, value in state().items() if value != before[name]])
"""


def task_of(factory, name):
    folder = packaged(factory, name) / BUNDLE / "preprocessing"
    return open_task(Preprocessing.load(folder), folder)


def encoded(picture, kind="PNG"):
    picture.save(stream := io.BytesIO(), kind)
    return stream.getvalue()


def peak_bytes(work):
    """Of Python and NumPy."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def lines_run(work):
    """A measure of work that no other load on the machine can change."""
    count, usual = 0, sys.gettrace()

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(usual)
    return count


def test_serving_changes_no_setting_of_the_process(tmp_path_factory):
    tasks = ("segmentation", "embedding", "speech-recognition")
    projects = [packaged(tmp_path_factory, task) for task in tasks]
    jobs = [(project / BUNDLE, scored(project)[0][:3]) for project in projects]
    done = command(sys.executable, "-c", STATE, json.dumps(jobs, default=str))
    assert "changed: []" in done.stdout, done.stdout


def test_the_callers_own_limit_for_pillow_holds(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(TrtforgeError, match=r"too many pixels for Pillow(.|\n)*Scale it down"):
        open_image(encoded(Image.new("L", (20, 20))))


@pytest.mark.parametrize(
    ("task", "size", "message"),
    [
        ("segmentation", (15_000, 15_000), "too many pixels"),
        ("segmentation", (7_000, 7_000), "is 7000 x 7000, so its"),
        ("classification", (9_000, 9_000), "is 9000 x 9000, so its"),
        ("segmentation", (2_000_000, 1), "would take"),
        ("detection", (1, 500_000), "would take"),
    ],
)
def test_a_small_image_file_that_expands_is_refused(tmp_path_factory, task, size, message):
    content = encoded(Image.new("1", size))
    items = [content] if "too many" in message else [content, Image.open(io.BytesIO(content))]
    with Predictor.load(packaged(tmp_path_factory, task) / BUNDLE, device="cpu") as loaded:
        for error in loaded(items, errors="return"):
            assert isinstance(error, TrtforgeError)
            assert message in str(error)


def test_a_photo_of_any_size_is_no_bomb(monkeypatch):
    monkeypatch.setattr(expansion, "ALWAYS_ALLOWED", 0)
    photo = Image.fromarray(np.random.default_rng(0).integers(256, size=(9, 9, 3), dtype="u1"))
    assert open_image(encoded(photo.resize((900, 600)), "JPEG")).size == (900, 600)
    with pytest.raises(TrtforgeError, match="would take"):
        open_image(encoded(Image.new("1", (900, 600))))


def test_a_jpeg_whose_header_claims_a_huge_image_is_not_given_to_the_gpu():
    content = encoded(Image.new("RGB", (64, 64)), "JPEG")
    sides = content.index(b"\xff\xc0") + 5
    assert plain_jpeg(content)
    assert not plain_jpeg(content[:sides] + (8000).to_bytes(2) * 2 + content[sides + 4 :])


def test_a_large_image_is_segmented_in_little_more_memory_than_its_answer(tmp_path_factory):
    task, logits, found = task_of(tmp_path_factory, "segmentation"), normal(1, 4, 32, 32), []
    (window,) = task.encode(Image.new("L", (3000, 2000)), print)
    peak = peak_bytes(lambda: found.append(task.decode([{"logits": logits}], [window.about])))
    assert peak < 2 * found[0].nbytes
    whole = torch.nn.functional.interpolate(torch.tensor(logits), (2000, 3000), mode="bilinear")
    assert np.mean(found[0] != whole[0].numpy().argmax(0)) < 1e-5


@pytest.mark.parametrize(
    ("rate", "message"), [(1, "a rate of 1 Hz"), (2_000_000_000, "shorter than a sample")]
)
def test_a_sound_with_a_false_rate_is_refused(tmp_path, rate, message):
    soundfile.write(file := tmp_path / "a.wav", wave := normal(15_000, scale=0.1), rate)
    for form in (file, file.read_bytes(), (wave, rate)):
        with pytest.raises(TrtforgeError, match=message):
            open_audio(form, 16_000, print)


@pytest.mark.parametrize("rate", [0, -8000, np.nan, "16000", None])
def test_a_rate_that_is_no_rate_is_refused(rate):
    with pytest.raises(TrtforgeError, match="Give it its true sample rate"):
        open_audio((normal(99), rate), 16_000, print)


def test_hours_of_compressed_silence_are_refused_before_they_are_decoded(tmp_path):
    soundfile.write(file := tmp_path / "a.flac", np.zeros(3_000_000, "i2"), 1000)

    def refused():
        with pytest.raises(TrtforgeError, match=r"a\.flac lasts 3,000 s(.|\n)*Cut it into parts"):
            open_audio(file, 16_000, print)

    assert peak_bytes(refused) < 3_000_000


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("token-classification", lambda n: sentence(0, n)),
        ("token-classification", lambda n: sentence(0, n).split()),
        ("question-answering", lambda n: ("ada", sentence(0, n))),
        ("question-answering", lambda n: (sentence(1, n), sentence(0, n))),
        ("ranking", lambda n: (sentence(1, n), sentence(0, n))),
        ("embedding", lambda n: sentence(0, n)),
        ("speech-recognition", lambda n: normal(50 * n)),
    ],
)
def test_ten_times_the_length_is_about_ten_times_the_work(tmp_path_factory, name, make):
    with Predictor.load(packaged(tmp_path_factory, name) / BUNDLE, device="cpu") as loaded:
        model = loaded._open().model

        def work_for(length):
            item, windows = make(length), []
            encoding = lines_run(lambda: windows.extend(model.encode(item, lambda _: None)))
            found = [model.run([each])[0] for each in windows], [each.about for each in windows]
            return encoding + lines_run(lambda: model.answers([found]))

        work_for(50)  # Loads the tokenizer.
        assert work_for(5000) < 12 * work_for(500)
