"""Each example in the docs, with its real weights, through `trtforge run` and `predict`."""

import json
import re
from pathlib import Path

import pytest
import skimage
from PIL import Image
from projects import ROOT, new_dvc_project
from ruamel.yaml import YAML

BLOCKS = re.findall(r"```yaml\n(models:.*?)```", (ROOT / "docs/examples.md").read_text(), re.DOTALL)
EXAMPLES = {
    name: model
    for block in BLOCKS
    for name, model in YAML(typ="safe").load(block)["models"].items()
}
CAT = Path(skimage.__file__).parent / "data/chelsea.png"
OPINIONS = {"positive": ("wonderful", "a joy"), "negative": ("dreadful", "a waste of time")}


def write_data(data):
    rows = [
        f"The {thing} was {word}.,{label}\n"
        for thing in ("film", "book", "meal")
        for label, words in OPINIONS.items()
        for word in words
    ]
    (data / "reviews.csv").write_text("text,label\n" + "".join(rows))
    for number, colour in enumerate(["blue", "green", "red"] * 4):
        (data / "colours" / colour).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (20 + number, 24), colour).save(data / f"colours/{colour}/{number}.png")


def write_keras_model(project):
    script = """import keras, numpy as np
from keras import layers
last = layers.Dense(3, "softmax")
body = [layers.Rescaling(1 / 255), layers.GlobalAveragePooling2D(), last]
model = keras.Sequential([keras.Input((32, 32, 3)), *body])
last.set_weights([9 * np.eye(3)[::-1], np.zeros(3)])
model.save("data/colours.keras")"""
    assert project.command("python", "-c", script, KERAS_BACKEND="torch").returncode == 0


@pytest.mark.parametrize(
    ("name", "item", "label"),
    [
        pytest.param("resnet50", CAT, "cat", marks=pytest.mark.hub),
        pytest.param("vit", CAT, "cat", marks=pytest.mark.hub),
        pytest.param("sentiment", "What a lovely day", "POSITIVE", marks=pytest.mark.hub),
        pytest.param("minilm", "What a lovely day", None, marks=pytest.mark.hub),
        ("colours", "data/colours/red/2.png", "red"),
    ],
)
def test_an_example_passes_at_fp32_and_fp16_and_predicts(tmp_path, name, item, label):
    project = new_dvc_project(
        tmp_path / "example",
        models={name: EXAMPLES[name]},
        precisions=["fp32", "fp16"],
        dataset={"calibration_samples": 4, "evaluation_samples": 9},
    )
    write_data(project.folder / "data")
    if name == "colours":
        write_keras_model(project)
    project.fast()
    assert [row["status"] for row in project.rows().values()] == ["passed", "passed"]
    done = project.command("trtforge", "predict", name, item, "--json")
    result = json.loads(done.stdout)
    has_gpu = project.results()["machine"]["gpu"] is not None
    assert ("model.engine" if has_gpu else "ONNX Runtime") in result["ran_on"]
    prediction = result["predictions"][0]
    if label:
        assert any(
            label in entry["label"] for entry in prediction["top"][: 2 if item == CAT else 1]
        )
    else:
        assert sum(x * x for x in prediction["outputs"]["embedding"][0]) == pytest.approx(
            1, abs=1e-2
        )
