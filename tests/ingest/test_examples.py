"""The examples that `tests/tasks` leaves: one with its real weights, and the others small."""

import contextlib
import json
import os

import independent
import pytest
import transformers
from PIL import Image
from task_projects import EXAMPLES
from tiny_tasks import CLASSES, LAYERS, save_model, save_text_model, sentences, write_table

from trtforge.cli.predict import predict

UNTRAINED = {"top1": {"at_least": 0}}


@pytest.fixture
def data(project):
    texts = (" ".join(words) for words in sentences([5] * 12))
    rows = zip(texts, ["positive", "negative"] * 6, strict=True)
    write_table(project.folder / "data/reviews.csv", ["text", "label"], rows)
    for number, colour in enumerate(["blue", "green", "red"] * 4):
        (folder := project.folder / "data/colours" / colour).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (20 + number, 24), colour).save(folder / f"{number}.png")
    return project.folder / "data"


@pytest.fixture
def predicted(project, capsys):
    def run(name, item, **keys):
        few = {"calibration_samples": 2, "evaluation_samples": 9}
        (row,) = (
            project.configure(models={"net": EXAMPLES[name] | keys}, dataset=few).run().values()
        )
        assert row["status"] == "passed", row["reason"]
        capsys.readouterr()
        with contextlib.chdir(project.folder):
            predict("net", [str(item)], top=1, as_json=True)
        return json.loads(capsys.readouterr().out)["predictions"][0]

    return run


def assert_as_transformers(prediction, source, inputs):
    model = independent.load(source)
    chances, (best,) = model(**inputs).logits.detach().softmax(1)[0], prediction["top"]
    assert best["label"] == model.config.id2label[int(chances.argmax())]
    assert best["confidence"] == pytest.approx(float(chances.max()), abs=1e-2)


@pytest.mark.parametrize("name", ["resnet50", "vit"])
def test_an_image_classifier(data, predicted, name):
    if name == "vit":
        config = transformers.ViTConfig(image_size=32, **LAYERS)
        processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    else:
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
        processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 32})
    source = save_model(data, "ImageClassification", config, processor, classes=CLASSES)
    found = predicted(
        name, file := data / "colours/red/2.png", source=f"hf:{source}", scores=UNTRAINED
    )
    assert_as_transformers(found, source, processor(Image.open(file), return_tensors="pt"))


def test_a_text_classifier(data, predicted):
    config = transformers.DistilBertConfig(dim=32, hidden_dim=32, n_layers=1, n_heads=2)
    source = save_text_model(data, "SequenceClassification", config, ["NEGATIVE", "POSITIVE"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokens = tokenizer("old boats", return_tensors="pt", return_token_type_ids=False)
    assert_as_transformers(
        predicted("sentiment", "old boats", source=f"hf:{source}", scores=UNTRAINED), source, tokens
    )


@pytest.mark.hub
def test_an_embedder_from_the_hub(data, predicted):
    (vector,) = predicted("minilm", "What a lovely day")["outputs"]["embedding"]
    assert (len(vector), sum(x * x for x in vector)) == (384, pytest.approx(1, abs=1e-2))


def test_a_keras_classifier(data, predicted):
    os.environ |= {"KERAS_BACKEND": "torch", "KERAS_TORCH_DEVICE": "cpu"}
    from keras import Input, Sequential, layers, ops

    body = [layers.Rescaling(1 / 255), layers.GlobalAveragePooling2D(), layers.Dense(3, "softmax")]
    model = Sequential([Input((32, 32, 3)), *body])
    body[-1].set_weights([9 * ops.flip(ops.eye(3), 0), ops.zeros(3)])
    model.save(data / "colours.keras")
    assert predicted("colours", data / "colours/red/2.png")["top"][0]["label"] == "red"
