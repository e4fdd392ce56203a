import jiwer
import numpy as np
import pytest
import soundfile
import tiny_generators as tiny
import torch
import transformers
from looping import LoopProject, greedy_texts

from trtforge import Predictor, TrtforgeError
from trtforge.ingest.sources.hf_rules import Rules
from trtforge.runtime.drivers.loop.record import Loop
from trtforge.tasks.modalities.spectra import Spectrum, stretches
from trtforge.tasks.speech_recognition import LoopedSpeech

RULES = {
    "no_repeat_ngram_size": 2, "min_length": 5, "forced_bos_token_id": 5, "forced_eos_token_id": 1,
    "bad_words_ids": [[40]], "repetition_penalty": 1.3,
}  # fmt: skip


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    """As in the trained models, its states grow past what fp16 holds."""
    model = tiny.generator("t5", num_beams=4, **RULES)
    with torch.no_grad():
        for stack in (model.encoder, model.decoder):
            stack.block[0].layer[-1].DenseReluDense.wi.weight *= 300
            stack.block[0].layer[-1].DenseReluDense.wo.weight *= 300
    return LoopProject.made(model, tmp_path_factory.mktemp("t5"), {"prompt": 16, "output": 12})


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    return LoopProject.made(tiny.generator("whisper"), folder, {"output": 13})


def test_t5_gets_the_texts_of_transformers_under_its_own_settings(t5):
    expected = greedy_texts(t5.data / "model", tiny.prompts(), 12)
    assert len(set(expected)) > 3
    with Predictor.load(t5.bundle, device="cpu") as predictor:
        assert [answer["text"] for answer in predictor(tiny.prompts())] == expected
    assert "beam search (4 beams). Decoding is greedy" in str(t5.results()["models"]["net"])


def test_the_overflow_of_t5_is_found_and_kept_in_fp32(t5):
    row = t5.rows()["fp16", 2]
    assert row["status"] == "passed"
    lowered = t5.folder / "models/lowered/net/fp16"
    assert "fp16 cannot hold them" in (lowered / "lowered.json").read_text()
    products = t5.read("lowered/net/fp16/lowered.json")["shares"]["products"]
    wide = sorted(name for name, kind in products.items() if kind != "fp16")
    assert wide == [
        "decoder.block.0.layer.2.DenseReluDense.wo/MatMul",
        "encoder/encoder.block.0.layer.1.DenseReluDense.wo/MatMul",
    ]


def test_an_encoder_that_is_left_over_from_the_last_item_fails(t5):
    generator, first = t5.generator(), []
    (encoder,) = generator.steps.encoders
    sound = encoder.run
    encoder.run = lambda feed, _: (first or first.append(sound(feed, None)) or first)[0]
    assert "logits#step" in " ".join(t5.verdict(generator).problems)


def test_whisper_finds_the_language_and_gets_the_texts_of_transformers(whisper, tmp_path):
    sounds = sorted((whisper.data / "sounds").iterdir())
    expected = greedy_texts(whisper.data / "model", sounds[:4], 10)
    with Predictor.load(whisper.bundle, device="cpu") as predictor:
        texts = [answer["text"] for answer in predictor(sounds)]
    # The tiny tokenizer does not know the three opening tokens for marks of its own.
    assert [text.split()[3:] for text in texts[:4]] == [text.split() for text in expected]
    assert len(texts[4].split()) > 13
    assert "over 1 s long, and was parted at pauses, in 1 sample" in whisper.notes
    project, truths = whisper.copy(tmp_path), [" ".join(text.split()[1:]) for text in texts]
    names = [file.name for file in sounds]
    tiny.write_table(project.data / "sounds/metadata.csv", file_name=names, text=truths)
    assert project.scores() == pytest.approx({"wer": jiwer.wer(truths, texts)})


def test_a_long_sound_streams_its_text_with_no_more_work_for_a_late_token(whisper, monkeypatch):
    sound, joined, join = sorted((whisper.data / "sounds").iterdir())[4], [], LoopedSpeech.join
    wave = np.tile(soundfile.read(sound)[0], 3)
    with Predictor.load(whisper.bundle, device="cpu") as predictor:
        (whole,) = predictor([wave])
        monkeypatch.setattr(
            LoopedSpeech,
            "join",
            lambda task, texts: joined.append(text := join(task, texts)) or text,
        )
        assert "".join(predictor.stream_text(wave)) == whole["text"]
    assert 0 < max(map(len, joined)) < len(whole["text"]) / 2


def test_an_output_that_ends_within_whispers_opening_is_refused(whisper, tmp_path):
    with pytest.raises(TrtforgeError, match=r"opens every answer with 3 tokens(.|\n)*to 4 or more"):
        whisper.copy(tmp_path).model(shapes={"output": 3}).until("export")


def test_the_spectrum_is_that_of_whispers_extractor(tmp_path):
    extractor = transformers.WhisperFeatureExtractor()
    tiny.write_sounds(tmp_path, [2.3, 30])
    for file in tmp_path.iterdir():
        wave = soundfile.read(file, dtype="float32")[0]
        theirs = extractor(wave, sampling_rate=16_000, return_tensors="np")["input_features"][0]
        ours = Spectrum(extractor.mel_filters, extractor.hop_length)(wave, extractor.n_samples)
        np.testing.assert_allclose(ours, theirs, atol=1e-3)


def test_a_long_sound_is_parted_at_its_pauses_and_loses_nothing():
    wave = np.random.default_rng(0).standard_normal(7000)
    wave[2600:2640] = wave[5500:5540] = 0
    pieces = list(stretches(wave, 3000))
    assert np.array_equal(np.concatenate(pieces), wave)
    assert np.cumsum([len(piece) for piece in pieces]) == pytest.approx([2620, 5520, 7000], abs=20)


@pytest.mark.parametrize(
    ("settings", "opening"),
    [
        ({}, [[290, 291], [292], [298]]),
        ({"language": "German", "task": "translate"}, [[291], [293], [298]]),
        ({"is_multilingual": False}, [[298]]),
    ],
)
def test_whispers_language_and_task_open_its_answer(settings, opening):
    config = transformers.GenerationConfig(**tiny.SPEECH | settings)
    loop = Loop(prompt=1, output=8, places=8, vocabulary=299, end_tokens=[1], caches={})
    rules, history, pads = Rules(config, loop), torch.zeros(1, 9).long(), torch.zeros(1).long()
    allowed = [
        np.flatnonzero(rules(torch.zeros(1, 299), history, torch.tensor([place]), pads) == 0)
        for place in range(1, len(opening) + 3)
    ]
    assert [tokens.tolist() for tokens in allowed[:-2]] == opening
    assert [(1 in tokens, 295 in tokens) for tokens in allowed[-2:]] == [(0, 0), (1, 0)]
