"""Each framework's models, made here at a tiny size, through the whole pipeline."""

import contextlib
import json
import os
import pickle

import numpy as np
import pytest
import torch
from graphs import graph, normal
from PIL import Image
from projects import new_dvc_project
from tiny_tasks import LAYERS

from trtforge import TrtforgeError
from trtforge.cli.predict import predict
from trtforge.core.samples import SampleSet

MODULE = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(10, 16)
        self.head = torch.nn.Linear(16, 4)

    def forward(self, ids, x):
        hidden = self.embedding(ids).mean(1) + x
        return {"embedding": hidden, "scores": self.head(hidden)}

class Drifting(torch.nn.Module):
    calls = iter(range(1, 100))

    def forward(self, x):
        return x * next(self.calls)

def wide():
    return torch.nn.Conv1d(1, 1, 7)

class Windowed(torch.nn.Module):
    def forward(self, x):
        if x.shape[2] % 4:
            x = torch.nn.functional.pad(x, (0, -x.shape[2] % 4))
        return x.unflatten(2, (-1, 4)).amax(3)
"""
INPUTS = {"x": ["batch", 16], "ids": {"shape": ["batch", "words"], "dtype": "int64"}}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "one", "two", "three", "good", "bad"]
TEXTS = [" ".join(WORDS[5 + n * k % 5] for k in range(1 + n % 7)) for n in range(16)]


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def passing(project):
    row = project.run()["fp16", 4]
    assert row["status"] == "passed", row["reason"]
    assert project.read("export/net/export.json")["framework_error"] < 1e-4
    return row


def pairs(project):
    inputs, outputs = (
        SampleSet(project.folder / f"models/{s}/net/evaluation") for s in ("dataset", "reference")
    )
    return list(zip(inputs, outputs, strict=True))


def photos(project):
    (project.folder / "data/photos").mkdir()
    for number in range(10):
        pixels = np.random.default_rng(number).integers(
            256, size=(40 + number, 55 - 2 * number, 3), dtype="u1"
        )
        Image.fromarray(pixels).save(project.folder / f"data/photos/{number}.png")
    return project.model(data="data/photos")


def predictions(project, capsys, *items):
    capsys.readouterr()
    with contextlib.chdir(project.folder):
        predict("net", items, top=2, as_json=True)
    return json.loads(capsys.readouterr().out)


@pytest.fixture
def coded(project):
    (project.folder / "my_networks.py").write_text(MODULE)
    return project.model(source="my_networks:Net", inputs=INPUTS, shapes={"words": [2, 5, 9]})


@pytest.mark.parametrize("name", ["weights.safetensors", "weights.pt"])
def test_a_module_gets_its_checkpoint(coded, name):
    from safetensors.torch import save_file

    exec(MODULE, space := {})
    net, file = space["Net"](), coded.folder / "data" / name
    if name.endswith(".pt"):
        torch.save(
            {"epoch": 3, "state_dict": {f"module.{k}": v for k, v in net.state_dict().items()}},
            file,
        )
    else:
        save_file(net.state_dict(), file)
    passing(
        coded.model(checkpoint=f"data/{name}").give(
            x=normal(12, 16), ids=np.arange(60).reshape(12, 5) % 10
        )
    )
    for sample, reference in pairs(coded):
        expected = net(**{key: torch.from_numpy(array) for key, array in sample.arrays.items()})
        for key, tensor in expected.items():
            np.testing.assert_allclose(reference.arrays[key], tensor.detach(), atol=1e-5)


def test_a_checkpoint_is_never_unpickled_nor_loaded_in_part(coded):
    file, sign = coded.folder / "data/weights.pt", coded.folder / "ran"
    coded.model(checkpoint="data/weights.pt").give(x=normal(12, 16))
    torch.save({"state_dict": Payload(sign)}, file, pickle_module=pickle)
    with pytest.raises(TrtforgeError, match="does not unpickle"):
        coded.until("export")
    assert not sign.exists()
    torch.save({"head.bias": torch.zeros(4)}, file)
    with pytest.raises(TrtforgeError, match=r"Missing key.*embedding"):
        coded.until("export")


def test_an_export_that_differs_from_its_framework_is_refused(coded):
    coded.model(source="my_networks:Drifting", inputs={"x": ["batch", 16]}, shapes={}).give(
        x=normal(12, 16)
    )
    with pytest.raises(TrtforgeError, match="differs from the framework"):
        coded.until("export")


@pytest.mark.parametrize(
    ("source", "steps", "words"),
    [
        ("wide", [1, 16, 16], r'"steps" at 1\. Use 7\.'),
        ("wide", 4, r'"steps" at 4\. Use 7\.'),
        (
            "Windowed",
            [8, 16, 18],
            r"runs at input shapes \[\[1, 1, 18\]\], and its export does not",
        ),
    ],
)
def test_an_end_of_a_range_that_does_not_run_is_named(coded, source, steps, words):
    coded.give(x=normal(12, 1, 16)).model(inputs={"x": ["batch", 1, "steps"]})
    with pytest.raises(TrtforgeError, match=words):
        coded.model(source=f"my_networks:{source}", shapes={"steps": steps}).until("dataset")


def test_a_pt2_program_with_a_fixed_batch(project):
    net = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.GELU())
    torch.export.save(
        torch.export.export(net, (torch.zeros(2, 16),)), project.folder / "data/net.pt2"
    )
    passing(project.model(source="data/net.pt2").give(x=normal(12, 16)))


def test_a_pt2_program_with_an_operator_of_torchvision(tmp_path):
    import torchvision

    class Pooled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = torch.nn.Conv2d(3, 8, 3)

        def forward(self, x):
            return torchvision.ops.roi_align(self.conv(x), torch.tensor([[0.0, 1, 1, 5, 5]]), 2)

    project = new_dvc_project(tmp_path / "project")
    program = torch.export.export(Pooled(), (torch.zeros(1, 3, 8, 8),))
    torch.export.save(program, project.folder / "data/net.pt2")
    project.model(source="data/net.pt2").give(x=normal(12, 3, 8, 8))
    # In a process of its own, since this one has torchvision's operators already.
    assert "export@net" in project.repro("export@net")


def test_an_output_of_maps_is_refused_with_the_way_out(project):
    text = """(float[b, 2] x) => (seq(map(int64, float[])) y) {
        y = ai.onnx.ml.ZipMap<classlabels_int64s=[0, 1]>(x) }"""
    model = graph(text)
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    with pytest.raises(TrtforgeError, match=r'(?s)"y" holds maps.*zipmap'):
        project.give(model, x=normal(12, 2)).until("check")


def test_timm_with_a_checkpoint_and_timms_own_preprocessing(project):
    import timm

    net = timm.create_model("test_resnet.r160_in1k", num_classes=7).eval()
    torch.save(net.state_dict(), project.folder / "data/tuned.pth")
    photos(project).model(source="timm:test_resnet.r160_in1k", checkpoint="data/tuned.pth").until(
        "reference"
    )
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
    for sample, reference in pairs(project):
        expected = transform(Image.open(project.folder / "data/photos" / sample.name))[None]
        np.testing.assert_allclose(sample.arrays["image"], expected, atol=1e-5)
        np.testing.assert_allclose(reference.arrays["logits"], net(expected).detach(), atol=1e-4)


def save_bert(project, head):
    import transformers

    folder = project.folder / "data/bert"
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = transformers.BertConfig(
        vocab_size=10, id2label={0: "sad", 1: "glad"}, initializer_range=0.2, **sizes
    )
    torch.manual_seed(0)
    net = getattr(transformers, head)(config).eval()
    tokenizer = transformers.BertTokenizer(vocab={word: n for n, word in enumerate(WORDS)})
    net.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    lines = "".join(f"{text},{['Sad', 'Glad'][n % 2]}\n" for n, text in enumerate(TEXTS))
    (project.folder / "data/texts.csv").write_text("text,label\n" + lines)
    project.model(source="hf:data/bert", data="data/texts.csv", shapes={"sequence": [4, 10, 16]})
    if head.endswith("Classification"):
        project.model(scores={"top1": {"at_least": 0}})  # It is not trained.
    return net, tokenizer


def test_a_text_classifier_predicts_what_transformers_does(project, capsys):
    net, tokenizer = save_bert(project, "BertForSequenceClassification")
    assert passing(project)["accuracy"]["top1"]
    assert all(sample.label is not None for sample, _ in pairs(project))
    result = predictions(project, capsys, "good one", "data/texts.csv")
    assert [p["input"] for p in result["predictions"]] == ["good one", *TEXTS]
    for prediction in result["predictions"]:
        expected = (
            net(**tokenizer(prediction["input"], return_tensors="pt")).logits.softmax(1)[0].tolist()
        )
        confidence = {entry["label"]: entry["confidence"] for entry in prediction["top"]}
        assert confidence == pytest.approx({"sad": expected[0], "glad": expected[1]}, abs=1e-2)


def save_llama(project, **marks):
    """A classifier whose config names no padding token."""
    import transformers

    _, tokenizer = save_bert(project, "BertForSequenceClassification")
    config = transformers.LlamaConfig(
        vocab_size=10, id2label={0: "sad", 1: "glad"}, initializer_range=0.2, **LAYERS
    )
    net = transformers.LlamaForSequenceClassification(config).eval()
    tokenizer.add_special_tokens(marks)
    for each in (net, tokenizer):
        each.save_pretrained(project.folder / "data/bert")
    return net, tokenizer


def test_a_decoder_that_classifies_takes_its_tokenizers_padding(project):
    net, tokenizer = save_llama(project)
    project.until("reference")
    assert "no pad_token_id" in " ".join(project.read("export/net/export.json")["notes"])
    for sample, reference in pairs(project):
        ids = tokenizer(sample.name, return_tensors="pt")["input_ids"]
        np.testing.assert_allclose(reference.arrays["logits"], net(ids).logits.detach(), atol=1e-4)


def test_it_is_refused_where_that_would_change_the_token_that_it_reads(project):
    save_llama(project, pad_token="[SEP]")
    with pytest.raises(TrtforgeError, match="Set pad_token_id"):
        project.until("export")


@pytest.mark.parametrize("mode", ["mean", "mean_sqrt_len"])
def test_an_embedder_is_pooled_as_sentence_transformers_says(project, mode):
    net, tokenizer = save_bert(project, "BertModel")
    folder = project.folder / "data/bert"
    kinds = ("Transformer", "Pooling", "Normalize")[: 3 if mode == "mean" else 2]
    steps = [
        {"type": f"sentence_transformers.models.{kind}", "name": kind, "path": kind}
        for kind in kinds
    ]
    steps[0]["path"] = ""
    (folder / "modules.json").write_text(json.dumps(steps))
    (folder / "Pooling").mkdir()
    pooling = {"word_embedding_dimension": 32, f"pooling_mode_{mode}_tokens": True}
    (folder / "Pooling/config.json").write_text(json.dumps(pooling))
    assert passing(project)["accuracy"]["outputs"]["embedding"]["min_cosine"] > 0.9999
    for sample, reference in pairs(project):
        tokens = net(**tokenizer(sample.name, return_tensors="pt")).last_hidden_state.detach()
        divisor = tokens.sum(1).norm() if mode == "mean" else tokens.shape[1] ** 0.5
        np.testing.assert_allclose(
            reference.arrays["embedding"], tokens.sum(1) / divisor, atol=1e-5
        )


def test_remote_code_and_an_untrained_head_are_refused(project):
    save_bert(project, "BertModel")
    file, sign = project.folder / "data/bert/config.json", project.folder / "ran"
    config = json.loads(file.read_text())
    file.write_text(json.dumps(config | {"architectures": ["BertForSequenceClassification"]}))
    with pytest.raises(TrtforgeError, match=r"classifier.*left random"):
        project.until("export")
    file.with_name("own.py").write_text(f"open({str(sign)!r}, 'w')")
    file.write_text(
        json.dumps(config | {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}})
    )
    with pytest.raises(TrtforgeError, match="custom code"):
        project.until("export")
    assert not sign.exists()


def test_a_keras_model_is_channels_last_and_predicts_what_keras_does(project, capsys):
    os.environ |= {"KERAS_BACKEND": "torch", "KERAS_TORCH_DEVICE": "cpu"}
    import keras

    keras.utils.set_random_seed(0)
    layers = keras.layers
    body = [
        layers.Rescaling(1 / 255),
        layers.Conv2D(8, 3),
        layers.Flatten(),
        layers.Dense(3, "softmax"),
    ]
    net = keras.Sequential([keras.Input((12, 12, 3), name="image"), *body])
    net.save(project.folder / "data/net.keras")
    passing(photos(project).model(source="data/net.keras", classes=["a", "b", "c"]))
    sample = pairs(project)[0][0]
    expected = net.predict(sample.arrays["image"], verbose=0)[0]
    best = predictions(project, capsys, f"data/photos/{sample.name}")["predictions"][0]["top"][0]
    assert best["label"] == "abc"[expected.argmax()]
    assert best["confidence"] == pytest.approx(expected.max(), abs=1e-2)
