import independent
import numpy as np
import pytest
import soundfile
from planting import assert_parts_at, plant
from task_projects import assert_ruined, fixtures
from tiny_tasks import tones

from trtforge.core.config.data import AudioPreprocess, Range
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.tasks import task_class
from trtforge.tasks.modalities.audio import AudioEncoder, open_audio

example, project = fixtures("speech")


def test_the_score_is_that_of_transformers_and_jiwer(example):
    assert example.reported == example.independent(independent.speech)


def test_frames_in_reverse_fail(example):
    def backwards(outputs, feed):
        outputs["logits"] = outputs["logits"][:, ::-1]

    assert_ruined(example.judged(backwards), "wer")


@pytest.mark.parametrize(("name", "rate"), [("a.wav", 8000), ("a.flac", 48000), ("a.mp3", 44100)])
def test_a_file_at_any_rate_and_in_stereo_gives_the_same_sound(tmp_path, name, rate):
    wave, notes = tones(1, rate=rate), []
    soundfile.write(tmp_path / name, np.column_stack([1.5 * wave, 0.5 * wave]), rate)
    ours, true = open_audio(tmp_path / name, 16_000, notes.append), tones(1)
    assert (len(ours), len(notes)) == (16_000, 2)
    spectra = [np.abs(np.fft.rfft(each.reshape(10, -1))) for each in (ours, true)]
    assert spectra[0].argmax(1).tolist() == spectra[1].argmax(1).tolist()
    assert ours.std() == pytest.approx(true.std(), rel=0.05)


def test_a_long_sound_is_transcribed_whole():
    """Each of this sound's values is the token that its frame should give."""
    letters, notes = "a|bb|cab|ba|" * 9, []
    preprocessing = Preprocessing(
        kind="audio",
        inputs=["x"],
        sizes=[Range(min=10, opt=50, max=90)],
        audio=AudioPreprocess(normalize=False),
        classes=["<blank>", *"|abc"],
        outputs={"logits": "y"},
    )
    wave = np.ravel([[preprocessing.classes.index(each)] * 3 + [0] for each in letters]).astype("f")
    task = task_class("speech-recognition")(preprocessing)
    windows = task.encode(wave, notes.append)
    outputs = [{"y": np.eye(5)[each.arrays["x"].astype(int)]} for each in windows]
    answer = task.decode(outputs, [each.about for each in windows])
    assert answer == {"text": letters.replace("|", " ").strip()}
    assert (len(windows), "overlapping windows" in notes[0]) == (7, True)


def test_case_and_punctuation_do_not_count(project, example):
    rows = independent.table(project.data / "clips/metadata.csv")
    lines = [f"{row['text'].title()}.;clips\\{row['file_name']}\r\n" for row in rows]
    (project.data / "clips/metadata.csv").write_text("".join(["Transcript;File\r\n", *lines]))
    assert project.scores() == pytest.approx(example.reported)


def test_a_broken_or_missing_sound_is_named(project):
    (project.data / "clips/3.wav").write_text("not a sound")
    project.refuses("cannot read the sound .*3.wav")
    (project.data / "clips/3.wav").unlink()
    project.refuses('metadata.csv, line 5: .* no file named "3.wav"')


def test_a_lost_normalisation_parts_it_from_its_library(project):
    assert_parts_at(plant(project, "audio", normalize=False), "normalisation")


def test_unmasked_padding_parts_it_from_its_library(project, monkeypatch):
    right = AudioEncoder._window

    def wrong(*given):
        window = right(*given)
        window.arrays["attention_mask"][:] = 1
        return window

    monkeypatch.setattr(AudioEncoder, "_window", wrong)
    assert_parts_at(project, "padding")
