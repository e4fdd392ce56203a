"""CLIP and SigLIP through `hf:`: one bundle embeds images and texts as transformers does."""

import json

import numpy as np
import pytest
import tiny_towers
from planting import assert_parts_at, parity, plant
from projects import NO_REPAIR, QUICK
from task_projects import EXAMPLES, TaskProject

import trtforge
from trtforge import TrtforgeError
from trtforge.cli.predict import predict
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.runtime.backends.onnxruntime import FileSession

BUNDLE = "models/package/bundles/net_batch_2"


def made(folder, make):
    project = TaskProject(folder, batch_sizes=[2], package={"allow_emulated": True})
    make(project.data / "model")
    rows = tiny_towers.captioned_images(folder / EXAMPLES["clip"]["data"])
    return project.configure(models={"net": EXAMPLES["clip"] | {"source": "hf:data/model"}}), rows


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    project, rows = made(tmp_path_factory.mktemp("clip"), lambda at: tiny_towers.clip(at, 2))
    return project.until("package"), rows


@pytest.fixture
def example(clip):
    return clip[0]


@pytest.fixture
def project(example, tmp_path):
    return example.copy(tmp_path)


def assert_answers_as_transformers(project, rows, device, error):
    images, texts = tiny_towers.in_transformers(project.data / "model", rows, padding=True)
    items = [item for file, text in rows for item in ({"image": str(file)}, {"text": text})]
    with trtforge.Predictor.load(project.folder / BUNDLE, device=device) as predictor:
        answers = predictor(items)
        (both,) = predictor([items[0] | items[1]])
    np.testing.assert_allclose(answers[::2], images, atol=error)
    np.testing.assert_allclose(answers[1::2], texts, atol=error)
    np.testing.assert_allclose([both["image"], both["text"]], answers[:2], atol=error)


def test_one_bundle_embeds_images_and_texts_as_transformers_does(example, clip):
    assert_answers_as_transformers(example, clip[1], "cpu", 2e-3)
    assert {file.name for file in (example.folder / BUNDLE).glob("*.engine")} == {
        "model.engine",
        "part_1.engine",
    }
    found = example.read("results/parity/net/parity.json")
    assert found["fault"] is None
    assert found["answers"] == found["items"] > len(clip[1])


@pytest.mark.gpu
@pytest.mark.slow
def test_both_towers_run_as_engines(tmp_path):
    project, rows = made(tmp_path, lambda at: tiny_towers.clip(at, 2))
    quick = {"benchmark": QUICK | {"items": False}, "validate": {"runs_under_load": 100}}
    project.configure(lower=NO_REPAIR, **quick).model(parity=False).until("package")
    row = project.rows()["fp16", 2]
    assert (row["status"], row["validated_on"]) == ("passed", "engine")
    assert min(row["loop"]["image_ms"], row["loop"]["text_ms"]) > 0
    assert_answers_as_transformers(project, rows, 0, 1e-2)


def test_an_item_runs_only_its_own_tower(example, clip, monkeypatch):
    ran, run = [], FileSession.__call__
    monkeypatch.setattr(FileSession, "__call__", lambda s, f: ran.extend(s.outputs) or run(s, f))
    with trtforge.Predictor.load(example.folder / BUNDLE, device="cpu") as predictor:
        predictor([{"text": "a cat"}])
        assert ran == ["text_embeds"]
        predictor([clip[1][0][0].read_bytes()])
        assert ran == ["text_embeds", "image_embeds"]
    engine = trtforge.Engine.load(example.folder / BUNDLE, device="cpu")
    outputs = engine.run({"pixel_values": np.ones((3, 3, 32, 32), "f")})
    assert {name: array.shape for name, array in outputs.items()} == {"image_embeds": (3, 16)}
    with pytest.raises(TrtforgeError, match='takes "input_ids", "attention_mask"'):
        engine.run({"input_ids": np.ones((3, 8), "i8")})


def test_an_item_that_does_not_say_what_it_is_is_refused(example):
    bad = {"could be a text": "a cat", "the keys": {"txt": "a"}, "list": {"text": ["a", "b"]}}
    with trtforge.Predictor.load(example.folder / BUNDLE, device="cpu") as predictor:
        *errors, good = predictor([*bad.values(), {"text": "a"}], errors="return")
    assert [words in str(error) for words, error in zip(bad, errors, strict=True)] == [True] * 3
    assert len(good) == 16


def test_the_command_takes_images_and_texts(example, clip, capsys):
    bundle, (file, text) = str(example.folder / BUNDLE), clip[1][0]
    predict(bundle, [str(file), text], 5, as_json=True, device="cpu")
    printed = json.loads(capsys.readouterr().out)["predictions"]
    assert [list(each["outputs"]) for each in printed] == [["image_embeds"], ["text_embeds"]]
    with pytest.raises(TrtforgeError, match=r"missing\.jpg"):
        predict(bundle, ["missing.jpg"], 5, as_json=True, device="cpu")


@pytest.mark.parametrize("output", ["image_embeds", "text_embeds"])
def test_a_fault_in_either_tower_fails_and_names_it(example, output):
    def fault(outputs, feed):
        outputs[output][:, 3] *= -1

    problems = example.judged(fault).problems
    assert problems
    assert all(f'"{output}"' in problem for problem in problems)


def test_parity_finds_a_mistake_in_either_tower(project):
    folder = project.folder / "models/dataset/net/items/preprocessing"
    stored = Preprocessing.load(folder)
    assert_parts_at(plant(project, "image", channels="bgr"), "the order of the colours")
    stored.paired.text.truncation_side = "left"
    stored.save(folder)
    assert_parts_at(project, "the text tower, or its tokens")


@pytest.mark.slow
def test_siglip_is_padded_to_its_full_length_with_no_mask(tmp_path):
    project, _ = made(tmp_path, tiny_towers.siglip)
    found = parity(project.until("prepare"))
    assert (found.fault, found.unchecked) == (None, None)
    inputs = project.read("prepared/net/prepared.json")["interface"]["inputs"]
    assert list(inputs) == ["pixel_values", "input_ids"]
    assert inputs["input_ids"]["min_shape"] == [1, tiny_towers.POSITIONS]


@pytest.mark.parametrize(
    ("table", "keys", "message"),
    [
        (None, {}, "has no texts.*\n.*metadata.csv"),
        ("file_name,label\n0.jpg,cat", {}, "in a column named text"),
        ("file_name,text\n0.jpg,a\nlost.jpg,b", {}, 'line 3: .* no image named "lost.jpg"'),
        ("file_name,text\n0.jpg,a\n1.jpg,a", {}, "fewer than two different texts"),
        (None, {"data": "sample:photos"}, "needs images and texts"),
        (None, {"task": "classification"}, "gives embeddings"),
    ],
)
def test_data_that_cannot_judge_both_towers_is_refused(project, table, keys, message):
    (file := project.folder / EXAMPLES["clip"]["data"] / "metadata.csv").unlink()
    if table:
        file.write_text(table)
    project.refuses(message, **keys)
