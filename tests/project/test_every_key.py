"""Each key of params.yaml, changed alone, changes a result, is refused, or is noted as idle."""

import contextlib
import copy
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import get_args, get_origin

import numpy as np
import onnx
import pebble
import pytest
import soundfile
from graphs import convnet, graph, ints, mlp, normal
from PIL import Image
from projects import Project
from pydantic import BaseModel
from tiny_tasks import yolo

from trtforge import TrtforgeError
from trtforge.compiler.graph.session import Session
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.core.samples import SampleSet
from trtforge.core.stored import sha256
from trtforge.evaluate.benchmark.host import time_calls
from trtforge.project import Cell
from trtforge.project.params.schema import Params
from trtforge.tasks import task_class

MODULE = """import torch
def net():
    torch.manual_seed(0)
    return torch.nn.Linear(16, 4)
"""
METRIC = """def hits(samples):
    return sum(int(each["outputs"]["y"].argmax() == each["label"]) for each in samples)
"""
WIDE = {"min_agreement": 0, "max_top1_drop": 100, "max_top5_drop": 100, "max_metric_drop": 100}
TIGHT = dict.fromkeys(WIDE, 0) | {"min_agreement": 1, "min_cosine": 1}
TIGHT |= dict.fromkeys(
    ("relative_error", "worst_sample_error", "worst_channel_error", "worst_element_error"), 1e-4
)


def photos(project):
    for number in range(16):
        pixels = np.random.default_rng(number).integers(256, size=(11, 17, 3), dtype="u1")
        (project.folder / f"data/photos/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(project.folder / f"data/photos/{number % 2}/{number}.png")
    project.give(convnet()).model(data="data/photos", preprocess={"scale": 0.01})
    project.model(scores={"top1": {"at_least": 0}})  # Noise has no right labels.


def letterboxed(project):
    photos(project)
    project.model(preprocess={"resize": "letterbox"})


def scores(project):
    """At int8 its first and fifth classes both change, so every budget has something to find."""
    x = normal(400, 16)
    ranked = np.argsort(-Session(mlp())({"x": x})["y"])
    labels = np.where(np.arange(400) % 2, ranked[:, 0], ranked[:, 4])
    (project.folder / "scoring.py").write_text(METRIC)
    project.configure(precisions=["int8"], validate={"tolerances": {"int8": WIDE}})
    project.configure(package={"allow_emulated": True}).give(mlp(), x=x, labels=labels)
    project.model(task="classification", metric="scoring:hits")
    onnx.save(mlp(seed=1), project.folder / "data/other.onnx")
    np.save(project.folder / "data/other.npy", normal(20, 16))


def sequences(project):
    text = "(float[batch, steps, 4] x) => (float[batch, steps, 4] y) { y = Tanh(x) }"
    project.give(graph(text), x=normal(12, 9, 4)).configure(batch_sizes=[2, 4])
    project.model(shapes={"steps": {"min": 2, "opt": 4, "max": 8}})


def module(project):
    (project.folder / "seeded.py").write_text(MODULE)
    project.give(input=normal(12, 16))
    project.model(source="seeded:net", inputs={"input": {"shape": ["batch", 16]}})


def deformed(project):
    """With a kernel of unknown size, a DeformConv runs on the host."""
    text = """(float[b, 4, 6, 6] x, float[4, 4, high, wide] w2) => (float[b, 4, 6, 6] y) {
        offsets = Conv(x, w1)  y = DeformConv(x, w2, offsets) }"""
    model = graph(text, w1=normal(2, 4, 1, 1, scale=0.1))
    project.model(batch_axis={"w2": "none"}, max_host_share=1)
    project.give(model, x=normal(24, 4, 6, 6), w2=normal(4, 4, 1, 1))


def boxes(project):
    with contextlib.chdir(project.folder):
        project.model(**yolo(Path("data")))


def sounds(project):
    text = """(float[batch, 4000] x) => (float[batch, 40, 3] logits) {
        frames = Reshape(x, shape)  logits = MatMul(frames, w) }"""
    (project.folder / "data/clips").mkdir()
    for number in range(4):
        soundfile.write(
            project.folder / f"data/clips/{number}.wav", normal(4000, seed=number), 16_000
        )
    project.give(graph(text, shape=ints(0, 40, 100), w=normal(100, 3)))
    project.model(data="data/clips", task="speech-recognition", classes=["<blank>", "|", "a"])


def offset(project):
    """At fp16 a large offset swallows the digits of the values."""
    text = """(float[batch, 16] x) => (float[batch, 4] y) {
        h = MatMul(x, w)  high = Add(h, offset)  y = Sub(high, offset) }"""
    project.give(graph(text, offset=np.full(4, 5000, "f"), w=normal(16, 4)), x=normal(32, 16))
    project.configure(precisions=["fp32", "fp16"])


def pinned(project):
    photos(project)
    project.configure(precisions=["auto"]).model(recipes={"4": {"precision": "int8"}})


def long_sums(project):
    text = "(float[batch, 1024] x) => (float[batch, 16] y) { y = MatMul(x, w) }"
    project.give(graph(text, w=normal(1024, 16)), x=normal(16, 1024))
    project.configure(precisions=["auto"]).model(recipes={"4": {"precision": "fp16"}})


def outliers(project):
    """Each sample has one value that is rare and large enough for `entropy` to clip."""
    text = "(float[batch, 1024, 16] x) => (float[batch, 1024, 16] y) { y = MatMul(x, w) }"
    x = normal(16, 1024, 16)
    x[:, 0, 0] = 10
    project.give(graph(text, w=normal(16, 16)), x=x)
    project.configure(precisions=["auto"]).model(recipes={"4": {"precision": "int8"}})


def searched(project):
    project.give(mlp(), x=normal(20, 16))
    project.configure(precisions=["auto"], auto={"precisions": ["fp16"]})


def graphs(project, stage):
    return [sha256(file) for file in sorted(project.folder.glob(f"models/{stage}/**/*.onnx"))]


def data(project):
    sets = [SampleSet(each) for each in sorted(project.folder.glob("models/dataset/net/*/"))]
    info = project.read("dataset/net/dataset.json")
    return [s.checksum() for s in sets if s.folder.name not in ("preprocessing", "items")], [
        info[key] for key in ("task", "classes", "notes")
    ]


def answers(project):
    """The reference's, for the first sample."""
    preprocessing = Preprocessing.load(project.folder / "models/dataset/net/preprocessing")
    first = next(iter(SampleSet(project.folder / "models/reference/net/evaluation")))
    return task_class(preprocessing.task)(preprocessing).answers([[first.arrays]], [[first.about]])


def engines(project):
    return [sha256(file) for file in sorted(project.folder.glob("models/engines/**/*.engine"))]


def verdicts(project):
    files = sorted(project.folder.glob("models/results/validation/**/validation.json"))
    return [json.loads(file.read_text())["status"] for file in files]


def timings(project):
    return project.results()["baselines"][0]["end_to_end_ms"]["iterations"]


def warm_up_runs(project):
    with contextlib.chdir(project.folder):
        method, calls = Cell("net").settings("baseline").method, []
    timed = time_calls(lambda: calls.append(None), method)
    return len(calls) - len(timed)


def report(project):
    """What is in it and what it says, with no figure that a clock could change."""
    results = project.results()
    rows = [
        [row[key] for key in ("precision", "batch", "status", "refused", "recipe")]
        + [len(row["streams"]), row["emulation"] is None, (row["accuracy"] or {}).get("metric")]
        for row in results["results"]
    ]
    files = sorted(file.name for file in project.folder.glob("models/results/timing/**/tim*.json"))
    return rows, results["notes"], results["models"]["net"]["serving"] is None, files


def package(project):
    return sorted(file.name for file in project.folder.glob("models/package/**/*.*"))


@dataclass(frozen=True)
class Effect:
    """Where to look: after the stages `first` to `last`, `seen` changes, or they say `refusal`."""

    first: str
    last: str
    seen: object = None
    refusal: str | None = None


def refused(stage, message):
    return Effect(stage, stage, refusal=message)


EXPORT = Effect("export", "export", lambda project: graphs(project, "export"))
DATA = Effect("dataset", "dataset", data)
ANSWERS = Effect("dataset", "dataset", answers)
LOWERED = Effect("dataset", "lower", lambda project: graphs(project, "lowered"))
ENGINES = Effect("search", "build", engines)
LEVEL = Effect("search", "report", lambda project: (engines(project), project.results()["notes"]))
VERDICTS = Effect("validate", "validate", verdicts)
TIMINGS = Effect("baseline", "report", timings)
REPORT = Effect("support", "report", report)
SCORES = Effect("validate", "report", report)
GATE = Effect("report", "report", report)
PACKAGE = Effect("report", "package", package)

KEYS = {
    "models.net.source": (scores, "data/other.onnx", EXPORT),
    "models.net.data": (scores, "data/other.npy", DATA),
    "models.net.revision": (scores, "main", refused("export", "revision")),
    "models.net.checkpoint": (module, "seeded.py", refused("export", "seeded.py")),
    "models.net.inputs.input.shape": (module, ["batch", 2, 16], EXPORT),
    "models.net.inputs.input.dtype": (module, "int64", refused("export", "dtype")),
    "models.net.shapes.steps.min": (sequences, 3, DATA),
    "models.net.shapes.steps.opt": (sequences, 5, DATA),
    "models.net.shapes.steps.max": (sequences, 7, DATA),
    "models.net.buckets": (photos, 2, refused("dataset", "cannot be used")),
    "models.net.batch_axis": (sequences, {"x": 1}, refused("dataset", "is the batch")),
    "models.net.plugins": (scores, ["scoring.py"], REPORT),
    "models.net.onnxruntime_ops": (scores, ["scoring.py"], refused("prepare", "scoring.py")),
    "models.net.max_host_share": (deformed, 0.5, refused("prepare", "max_host_share")),
    "models.net.calibration_data": (scores, "data/other.npy", DATA),
    "models.net.labels": (photos, "none", DATA),
    "models.net.classes": (photos, list("abcd"), DATA),
    "models.net.preprocess.resize": (photos, "stretch", DATA),
    "models.net.preprocess.crop_fraction": (photos, 0.8, DATA),
    "models.net.preprocess.fill": (letterboxed, 0, DATA),
    "models.net.preprocess.interpolation": (photos, "nearest", DATA),
    "models.net.preprocess.antialias": (photos, False, DATA),
    "models.net.preprocess.channels": (photos, "bgr", DATA),
    "models.net.preprocess.scale": (photos, 1, DATA),
    "models.net.preprocess.mean": (photos, 0.5, DATA),
    "models.net.preprocess.std": (photos, 0.5, DATA),
    "models.net.audio.sample_rate": (sounds, 8000, DATA),
    "models.net.audio.normalize": (sounds, False, DATA),
    "models.net.postprocess.layout": (boxes, "yolov5", refused("dataset", "classes lack")),
    "models.net.postprocess.box_format": (boxes, "xywh", ANSWERS),
    "models.net.postprocess.box_units": (boxes, "fractions", ANSWERS),
    "models.net.postprocess.min_score": (boxes, 0.01, ANSWERS),
    "models.net.postprocess.max_iou": (boxes, 0.1, ANSWERS),
    "models.net.postprocess.ignore_label": (boxes, 9, refused("dataset", "would have no effect")),
    "models.net.postprocess.ignore_case": (boxes, True, refused("dataset", "would have no effect")),
    "models.net.postprocess.scores": (boxes, "logits", ANSWERS),
    "models.net.postprocess.class_axis": (
        boxes,
        "last",
        refused("dataset", "would have no effect"),
    ),
    "models.net.postprocess.keypoint_shape": (boxes, [1, 3], refused("dataset", "no effect")),
    "models.net.postprocess.depth_type": (boxes, "metric", refused("dataset", "have no effect")),
    "models.net.postprocess.depth_scale": (boxes, 256, refused("dataset", "have no effect")),
    "models.net.postprocess.output_range": (boxes, [0, 1], refused("dataset", "have no effect")),
    "models.net.postprocess.output": (boxes, "y", refused("dataset", "would have no effect")),
    "models.net.scores.metric.at_least": (scores, 400, SCORES),
    "models.net.scores.metric.at_most": (scores, 1, SCORES),
    "models.net.scores.metric.max_loss": (scores, 0, VERDICTS),
    "models.net.tokenizer": (photos, "data", DATA),
    "models.net.depends_on": (photos, ["data/net.onnx"], REPORT),
    "models.net.call": (photos, "app:run", refused("export", "needs a model in PyTorch")),
    "models.net.keep_in_pytorch": (photos, ["vae"], refused("export", "only with `call`")),
    "models.net.keep_fp32": (photos, ["second_node"], LOWERED),
    "models.net.keep_16bit": (scores, ["hidden_node"], LOWERED),
    "models.net.recipes.4.precision": (pinned, "fp16", ENGINES),
    "models.net.recipes.4.rewrites": (pinned, ["channels"], ENGINES),
    "models.net.recipes.4.skip": (pinned, ["channels 8x8"], REPORT),
    "models.net.recipes.4.calibration": (outliers, "entropy", ENGINES),
    "models.net.recipes.4.keep_16bit": (pinned, ["second_node"], ENGINES),
    "models.net.recipes.4.keep_fp32": (pinned, ["second_node"], ENGINES),
    "models.net.recipes.4.fp32_sums": (long_sums, True, ENGINES),
    "models.net.recipes.4.optimization_level": (pinned, 0, LEVEL),
    "models.net.input_type": (pinned, "uint8", ENGINES),
    "models.net.task": (photos, "other", DATA),
    "models.net.parity": (scores, False, REPORT),
    "models.net.metric": (scores, "scoring:misses", refused("score", "misses")),
    **{
        f"{place}.{key}": (scores, value, VERDICTS)
        for place in ("models.net.accuracy", "models.net.outputs.y", "validate.tolerances.int8")
        for key, value in TIGHT.items()
    },
    "precisions": (photos, ["bf16"], REPORT),
    "batch_sizes": (photos, [3], REPORT),
    "export.opset": (module, 18, EXPORT),
    "dataset.calibration_samples": (scores, 7, DATA),
    "dataset.evaluation_samples": (scores, 7, DATA),
    "dataset.seed": (scores, 7, DATA),
    "lower.calibration": (outliers, "entropy", ENGINES),
    "lower.repair": (offset, False, VERDICTS),
    "lower.repair_seconds": (scores, 1, REPORT),
    "auto.seconds": (photos, 1, REPORT),
    "auto.precisions": (searched, ["bf16"], REPORT),
    "build.runtime": (photos, "tensorrt", refused("export", '"tensorrt" is not installed')),
    "build.profile": (sequences, "dynamic", ENGINES),
    "build.optimization_level": (photos, 0, LEVEL),
    "build.workspace_mib": (photos, 1, ENGINES),
    "build.timeout_s": (photos, 0.001, REPORT),
    "validate.always_emulate": (photos, True, REPORT),
    "validate.runs_under_load": (photos, 20_000, REPORT),
    "validate.workaround_seconds": (photos, 0, REPORT),
    "benchmark.warmup_ms": (photos, 300, Effect("baseline", "baseline", warm_up_runs)),
    "benchmark.duration_s": (photos, 0.1, TIMINGS),
    "benchmark.iterations": (photos, 7, TIMINGS),
    "benchmark.streams": (photos, [1, 2], REPORT),
    "benchmark.cold_l2": (photos, True, REPORT),
    "benchmark.export_times": (photos, True, REPORT),
    "benchmark.items": (photos, False, REPORT),
    "report.max_p99_ms": (photos, 1e-9, GATE),
    "report.beside": (photos, ["none.json"], refused("report", "none.json")),
    "gate.require_engine": (scores, True, GATE),
    "gate.max_latency_ms": (scores, 1e-9, GATE),
    "gate.max_engine_mib": (scores, 1e-9, GATE),
    "gate.max_relative_error": (scores, 1e-9, GATE),
    "gate.min_agreement": (scores, 1, GATE),
    "gate.min_top1": (scores, 99, GATE),
    "gate.max_top1_drop": (scores, 0, GATE),
    "package.allow_emulated": (scores, False, PACKAGE),
    "package.cpu": (scores, False, PACKAGE),
    "package.triton": (scores, False, PACKAGE),
}
EXAMPLE_NAMES = {
    "models": "net", "inputs": "input", "shapes": "steps", "recipes": "4", "outputs": "y",
    "tolerances": "int8", "scores": "metric",
}  # fmt: skip


def leaves(section):
    def inner(kind):
        if get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, BaseModel):
            return kind
        return next(filter(None, map(inner, get_args(kind))), None)

    for name, field in section.model_fields.items():
        key = field.alias or name
        if below := inner(field.annotation):
            key += f".{EXAMPLE_NAMES[key]}" if get_origin(field.annotation) is dict else ""
            yield from (f"{key}.{leaf}" for leaf in leaves(below))
        else:
            yield key


def test_every_key_has_an_entry():
    assert sorted(KEYS) == sorted(leaves(Params))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    done = {}

    def copy_of(setup, folder):
        if setup not in done:
            done[setup] = Project(tmp_path_factory.mktemp(setup.__name__))
            setup(done[setup])
            done[setup].until("package")
        folder = shutil.copytree(done[setup].folder, folder)
        return Project(folder, **copy.deepcopy(done[setup].params))

    return copy_of


@pytest.mark.parametrize("key", KEYS)
def test_a_key_has_an_effect(key, finished, tmp_path, monkeypatch):
    # pebble first looks at a time limit after two of these. A tiny build can beat the default.
    monkeypatch.setattr(pebble.CONSTS, "sleep_unit", 0.002)
    setup, value, effect = KEYS[key]
    project = finished(setup, tmp_path / "project")
    before = effect.seen and effect.seen(project)
    *sections, last = key.split(".")
    place = project.params
    for section in sections:
        place = place.setdefault(section, {})
    place[last] = value
    project.configure()
    if effect.refusal:
        with pytest.raises(TrtforgeError, match=effect.refusal):
            project.until(effect.last, effect.first)
    else:
        assert effect.seen(project.until(effect.last, effect.first)) != before


@pytest.mark.parametrize("effect", [EXPORT, DATA, LOWERED, ENGINES, TIMINGS, REPORT, PACKAGE])
def test_with_no_change_nothing_that_is_looked_at_changes(effect, finished, tmp_path):
    project = finished(photos, tmp_path / "project")
    before = effect.seen(project)
    assert effect.seen(project.until(effect.last, effect.first)) == before
