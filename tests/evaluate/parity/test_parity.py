"""The stage that compares trtforge with a model's library. `tests/tasks` has each task's own."""

import contextlib
import json
from pathlib import Path

import pytest
import soundfile
import timm
import torch
import transformers
from PIL import Image
from planting import IMAGE_MISTAKES, assert_parts_at, parity, plant, squash, unmask_padding
from served import photo
from task_projects import TaskProject
from timm.data import create_transform
from tiny_tasks import (
    CLASSES,
    LAYERS,
    SOUND_LAYERS,
    save_model,
    save_text_model,
    sentences,
    tones,
    write_table,
)

from trtforge import TrtforgeError
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.evaluate.parity import inputs
from trtforge.evaluate.parity.items import choose
from trtforge.evaluate.parity.speed import time_library
from trtforge.ingest.libraries.library import Request
from trtforge.ingest.sources import find_source
from trtforge.ingest.sources.exported import ExportInfo
from trtforge.ingest.sources.from_timm import preprocess_of
from trtforge.ingest.sources.settings import ExportSettings
from trtforge.tasks.modalities.images import ImageEncoder
from trtforge.tasks.one_output import OneOutput

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def text_classifier(tmp_path_factory):
    project = TaskProject(tmp_path_factory.mktemp("texts"), package={"allow_emulated": True})
    config = transformers.BertConfig(**LAYERS)
    save_text_model(project.data, "SequenceClassification", config, CLASSES)
    texts = [[" ".join(words)] for words in sentences(range(3, 15))]
    write_table(project.data / "texts.csv", ["text"], texts)
    return project.model(source="hf:data/model", data="data/texts.csv").until("package")


@pytest.fixture(scope="module")
def image_classifier(tmp_path_factory):
    project = TaskProject(tmp_path_factory.mktemp("images"), batch_sizes=[2])
    torch.manual_seed(0)
    model = timm.create_model("test_convnext", num_classes=7)
    model.head.fc.weight.data *= 20
    torch.save(model.state_dict(), project.data / "net.pt")
    (project.data / "photos").mkdir()
    for number in range(12):
        photo(number).save(project.data / f"photos/{number}.jpg")
    keys = {"source": "timm:test_convnext", "checkpoint": "data/net.pt", "data": "data/photos"}
    return project.model(**keys).until("prepare")


@pytest.fixture
def texts(text_classifier, tmp_path):
    return text_classifier.copy(tmp_path / "texts")


@pytest.fixture
def images(image_classifier, tmp_path):
    return image_classifier.copy(tmp_path / "images")


def test_the_results_say_what_was_compared(text_classifier):
    found = text_classifier.results()["models"]["net"]["parity"]
    assert found["library"] == f"transformers {transformers.__version__}"
    assert (found["fault"], found["items"], found["answers"]) == (None, 14, 14)


def test_a_difference_closes_the_gate_and_keeps_the_item_out_of_tracked_files(texts, monkeypatch):
    unmask_padding(monkeypatch)
    assert_parts_at(texts, "padding")
    item = parity(texts).shown[0].removeprefix("Item: '")[:40]
    with pytest.raises(TrtforgeError, match="part at this step: padding"):
        texts.until("package", "report")
    assert not (texts.folder / "models/package/bundles").exists()
    assert item in (texts.folder / "reports/report.html").read_text()
    for name in ("results.json", "report.md", "junit.xml", "results.csv"):
        assert item not in (texts.folder / "reports" / name).read_text()

    texts.model(parity=False).until("package", "parity")
    assert texts.results()["models"]["net"]["parity"]["unchecked"] == "`parity` is false."


def test_a_wrong_activation_is_found(texts, images, monkeypatch):
    monkeypatch.setattr("trtforge.tasks.classification.softmax", squash)
    assert_parts_at(texts, "activation")
    assert_parts_at(images, "activation")


@pytest.mark.parametrize("problem", ["multi_label_classification", "regression"])
def test_mistakes_are_found_in_the_other_heads_of_a_text_model(texts, monkeypatch, problem):
    config = texts.data / "model/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"problem_type": problem}))
    assert parity(texts.until("prepare")).fault is None
    values = OneOutput.values
    monkeypatch.setattr(OneOutput, "values", lambda *given: squash(values(*given)))
    assert_parts_at(texts, "activation")
    unmask_padding(monkeypatch)
    assert_parts_at(texts, "padding")


def test_mistakes_are_found_in_a_classifier_of_audio(tmp_path, monkeypatch):
    project = TaskProject(tmp_path)
    config = transformers.Wav2Vec2Config(feat_extract_norm="layer", **SOUND_LAYERS)
    extractor = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True)
    save_model(project.data, "AudioClassification", config, extractor, classes=CLASSES)
    (project.data / "clips").mkdir()
    for number in range(8):
        soundfile.write(project.data / f"clips/{number}.wav", tones(1, number), 16_000)
    project.model(source="hf:data/model", data="data/clips")
    assert parity(project.until("prepare")).fault is None
    monkeypatch.setattr("trtforge.tasks.classification.softmax", squash)
    assert_parts_at(project, "activation")
    assert_parts_at(plant(project, "audio", normalize=False), "normalisation")


def test_a_wrong_pooling_is_found(texts, monkeypatch):
    transformers.AutoModel.from_pretrained(texts.data / "model").save_pretrained(
        texts.data / "model"
    )
    monkeypatch.setattr(
        "trtforge.ingest.sources.from_hf._mean_of_tokens",
        lambda result, inputs: result.last_hidden_state[:, 0],
    )
    assert_parts_at(texts.until("prepare"), "pooling")


def test_a_text_that_is_cut_too_soon_is_found_with_only_short_texts_in_the_data(texts):
    folder = texts.folder / "models/dataset/net/items/preprocessing"
    preprocessing = Preprocessing.load(folder)
    preprocessing.sizes = [preprocessing.sizes[0].within(128)]
    preprocessing.save(folder)
    assert_parts_at(texts, "truncation")


def test_a_tokenizer_that_lost_a_setting_is_found(texts):
    file = texts.folder / "models/dataset/net/items/preprocessing/tokenizer.json"
    tokenizer = json.loads(file.read_text())
    tokenizer["normalizer"]["handle_chinese_chars"] = False
    file.write_text(json.dumps(tokenizer))
    assert_parts_at(texts, "tokenisation")


def test_the_library_is_held_to_the_users_own_length(texts):
    found = parity(texts.model(shapes={"sequence": 12}).until("prepare", "dataset"))
    assert (found.fault, found.answers) == (None, 14)
    assert "`shapes`" in found.notes[0]


@pytest.mark.parametrize(("step", "mistake"), [*IMAGE_MISTAKES, ("resize", {"crop_fraction": 0.9})])
def test_a_mistake_in_preparing_an_image_is_found(images, step, mistake):
    assert_parts_at(plant(images, "image", **mistake), step)


def test_the_users_own_preprocess_is_no_mistake(images):
    assert parity(images).answers == 15
    found = parity(images.model(preprocess={"resize": "stretch"}).until("prepare", "dataset"))
    assert (found.fault, found.answers) == (None, 15)
    assert "`preprocess`" in found.notes[0]


@pytest.mark.parametrize("given", [{}, {"mean": 0.0}, {"interpolation": "nearest"}])
def test_what_preprocess_leaves_out_of_the_colours_is_the_models_own(images, given):
    def settled():
        return Preprocessing.load(images.folder / "models/dataset/net/preprocessing").image

    own = settled()
    assert own.mean != [0] and own.std != [1] and own.interpolation == "bicubic"
    images.model(preprocess={"resize": "stretch", **given}).until("prepare", "dataset")
    expected = {"resize": "stretch", "crop_fraction": 1, "interpolation": "bicubic"} | given
    expected |= {"mean": [0], "std": [1]} if "mean" in given else {"mean": own.mean, "std": own.std}
    assert {key: getattr(settled(), key) for key in expected} == expected


def test_preprocess_needs_a_mean_in_place_of_a_processor_that_is_not_imitated(tmp_path):
    project, config = TaskProject(tmp_path), transformers.ViTConfig(**LAYERS, image_size=32)
    inner, outer = ({"height": side, "width": side} for side in (24, 32))
    processor = transformers.ViTImageProcessor(size=inner, do_pad=True, pad_size=outer)
    save_model(project.data, "ImageClassification", config, processor, classes=CLASSES)
    (project.data / "photos").mkdir()
    for number in range(12):
        photo(number).save(project.data / f"photos/{number}.jpg")
    project.model(source="hf:data/model", data="data/photos", preprocess={"resize": "stretch"})
    with pytest.raises(TrtforgeError, match="has no `mean` or `std`"):
        project.until("dataset")
    project.model(preprocess={"resize": "stretch", "mean": 0.5, "std": 0.5}).until("dataset")


def test_a_library_that_cannot_run_closes_the_gate(images, monkeypatch):
    monkeypatch.setattr("trtforge.ingest.libraries.in_timm.create_transform", lambda **_: 1 / 0)
    found = parity(images)
    assert "could not be run" in found.fault and "division by zero" in found.shown[0]


@pytest.mark.parametrize("size", [(333, 501), (700, 301), (131, 97), (1500, 20), (41, 4301)])
@pytest.mark.parametrize(
    ("mode", "fraction"),
    [("center", 0.875), ("center", 1.15), ("squash", 0.9), ("border", 1.0), ("border", 0.9)],
)
def test_every_way_in_which_timm_fits_an_image(mode, fraction, size):
    config = {"crop_mode": mode, "crop_pct": fraction, "interpolation": "bicubic"}
    config |= {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.2, 0.3)}
    image = Image.effect_noise(size, 60).convert("RGB")
    preprocessing = Preprocessing(kind="image", inputs=["x"], image=preprocess_of(config))
    ours = ImageEncoder(preprocessing, Path()).arrays(image, 64, 64)
    theirs = create_transform((3, 64, 64), **config)(image)[None].numpy()
    assert inputs.image_difference(ours, {"input": theirs}, 1 / 255) is None


def test_the_longest_and_the_oddest_texts_come_first():
    raw = dict(enumerate(["a plain text"] * 500))
    raw |= {123: "long " * 99, 321: "!?\t\N{EURO SIGN}", 400: "a"}
    sizes = [{"min": 1, "opt": 8, "max": 8}]
    chosen = choose(raw, Preprocessing(kind="text", inputs=[], sizes=sizes))
    assert {"item 124", "item 322", "item 401"} <= {each.name for each in chosen[:5]}
    assert len(chosen) <= 40


@pytest.mark.parametrize("name", ["text_classifier", "image_classifier"])
def test_a_library_is_timed_from_raw_items_and_alone(name, request):
    project = request.getfixturevalue(name)
    model = project.params["models"]["net"]
    settings = ExportSettings(source=model["source"], checkpoint=model.get("checkpoint"))
    items = sorted((project.data / "photos").glob("*")) or ["ada met bo", "old boats in oslo"]
    with contextlib.chdir(project.folder), torch.no_grad():
        opened = Request(settings, ExportInfo.load(Path("models/export/net")))
        speed = time_library(find_source(settings.source).open_library(opened), items, 3)
    assert speed.batch == 3 and speed.items_per_second > 0 and speed.eager_ms > 0


@pytest.mark.gpu
def test_the_library_is_timed_on_the_gpu(text_classifier):
    found = text_classifier.results()["models"]["net"]["library"]
    assert found["reason"] is None
    assert [(each["batch"], each["precision"]) for each in found["speeds"]] == [(4, "fp16")]
