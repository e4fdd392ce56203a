"""A packaged project for each task, from graphs that need no export, and what validation scored."""

import fcntl
import json
import os

import numpy as np
import pytest
from dense_models import strided
from graphs import convnet, graph, ints, normal
from PIL import Image
from projects import Project

from trtforge.core.records.preprocessing import Preprocessing
from trtforge.core.samples import SampleSet, infer_each
from trtforge.evaluate.validate.answers import answers
from trtforge.ingest.datasets.raw import read_raw
from trtforge.runtime.manifest import Manifest
from trtforge.tasks import task_class
from trtforge.tasks.json_answers import to_json

BUNDLE = "models/package/bundles/net_batch_4"
WORDS = ["ada", "bo", "lima", "oslo", "met", "left", "saw", "in", "at", "river", "boat", "old"]
TEXT = "int64[batch, length] input_ids, int64[batch, length] attention_mask"
LENGTHS = {"length": [16, 32, 64]}
LOOSE = {"relative_error": 0.1}  # These tests are not of the precision.


def photo(number, size=None):
    """Smooth, so that two JPEG decoders differ as little as on a real one."""
    grain = np.random.default_rng(number).integers(256, size=(3, 4, 3), dtype="u1")
    return Image.fromarray(grain).resize(size or (96 + 8 * (number % 5), 128 - 9 * (number % 7)))


def _photos(project, model, **keys):
    (project.folder / "data/photos").mkdir()
    for number in range(24):
        photo(number).save(project.folder / f"data/photos/{number:02}.jpg", quality=92)
    return project.give(model).model(data="data/photos", **keys)


def sentence(number, length):
    return " ".join(np.random.default_rng(number).choice(WORDS, length))


def _texts(project, outputs, head, rows, weights, **keys):
    """Each token's vector depends on the whole text, and on no padding."""
    import transformers

    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    tokenizer = transformers.BertTokenizer(vocab={token: n for n, token in enumerate(tokens)})
    tokenizer.save_pretrained(project.folder / "data/tokenizer")
    body = """vectors = Gather(table, input_ids)
        mask = Cast<to=1>(attention_mask)
        column = Unsqueeze(mask, two)
        kept = Mul(vectors, column)
        total = ReduceSum(kept, one)
        mixed = Add(kept, total)"""
    shared = {"table": normal(len(tokens), 8, scale=0.2), "one": ints(1), "two": ints(2)}
    project.give(graph(f"({TEXT}) => ({outputs}) {{ {body} {head} }}", **shared, **weights))
    file = project.folder / "data/rows.jsonl"
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return project.model(data="data/rows.jsonl", tokenizer="data/tokenizer", shapes=LENGTHS, **keys)


def classification(project):
    return _photos(project, convnet("batch, 3, 32, 32", 6), classes=list("abcdeé"))


def embedding(project):
    rows = [{"text": sentence(number, 3 + number)} for number in range(24)]
    return _texts(project, "float[batch, 8] embedding", "embedding = Flatten(total)", rows, {})


def detection(project):
    text = """(float[batch, 3, 32, 32] image) => (float[batch, 7, 16] output0) {
        cells = AveragePool<kernel_shape=[8, 8], strides=[8, 8]>(image)
        logits = Conv(cells, w)
        shares = Sigmoid(logits)
        flat = Reshape(shares, shape)
        scaled = Mul(flat, gain)
        output0 = Add(scaled, anchors) }"""
    anchors = np.zeros((7, 16), "f")
    anchors[:2], anchors[2:4] = np.mgrid[2:32:8, 2:32:8].reshape(2, 16)[::-1], 4
    gain = np.float32([4, 4, 4, 4, 1, 1, 1])[:, None]
    model = graph(
        text, w=normal(7, 3, 1, 1, scale=3), shape=ints(0, 7, 16), gain=gain, anchors=anchors
    )
    return _photos(project, model, classes=list("abc"), postprocess={"layout": "yolov8"})


def detection_with_nms(project):
    """Each image has 16 rows, and a suppressed one scores nothing."""
    text = """(float[batch, 3, 32, 32] image) => (float[batch, 16, 6] rows) {
        cells = AveragePool<kernel_shape=[8, 8], strides=[8, 8]>(image)
        logits = Conv(cells, w)
        shares = Sigmoid(logits)
        flat = Reshape(shares, shape)
        across = Transpose<perm=[0, 2, 1]>(flat)
        scaled = Mul(across, gain)
        all = Add(scaled, anchors)
        boxes = Slice(all, zero, four, two)
        scores = Slice(flat, four, five, one)
        kept = NonMaxSuppression(boxes, scores, most, iou)
        places = Gather<axis=1>(kept, ends)
        found = GatherND(all, places)
        none = Mul(all, nothing)
        rows = ScatterND(none, places, found) }"""
    corners, anchors = np.mgrid[0:32:8, 0:32:8].reshape(2, 16)[::-1].T, np.zeros((16, 6), "f")
    anchors[:, :4] = np.hstack([corners, corners + 14])
    numbers = {"zero": 0, "one": 1, "two": 2, "four": 4, "five": 5, "most": 16}
    model = graph(
        text, w=normal(6, 3, 1, 1, scale=3), shape=ints(0, 6, 16), anchors=anchors, ends=ints(0, 2),
        gain=np.float32([1, 1, 1, 1, 1, 0]), iou=np.float32([0.1]), nothing=np.float32(0),
        **{name: ints(number) for name, number in numbers.items()},
    )  # fmt: skip
    return _photos(project, model, classes=["a"], postprocess={"layout": "rows"})


def segmentation(project):
    text = "(float[batch, 3, 32, 32] x) => (float[batch, 4, 32, 32] logits) { logits = Conv(x, w) }"
    return _photos(project, graph(text, w=normal(4, 3, 1, 1)), classes=list("abcd"))


def depth(project):
    """The taller images need tiles."""
    shapes = {"height": [32, 64, 96], "width": [32, 96, 128]}
    return _photos(project, strided(channels=1), shapes=shapes)


def image_to_image(project):
    """Every image needs tiles."""
    return _photos(project, strided(upscale=2), shapes={"height": 64, "width": 96})


def token_classification(project):
    """The longest texts need several windows."""
    rows = [
        {"tokens": sentence(n, 3 + 4 * n).split(), "tags": ["O"] * (3 + 4 * n)} for n in range(24)
    ]
    outputs, head = "float[batch, length, 3] logits", "logits = MatMul(vectors, w)"
    keys = {"classes": ["O", "B-PER", "I-PER"], "labels": "none"}
    return _texts(project, outputs, head, rows, {"w": normal(8, 3)}, **keys)


def question_answering(project):
    rows = [{"question": sentence(n, 3), "context": sentence(n + 99, 5 + 4 * n)} for n in range(24)]
    outputs = "float[batch, length] start_logits, float[batch, length] end_logits"
    head = "bent = Sin(mixed) start_logits = MatMul(bent, w) end_logits = MatMul(bent, v)"
    return _texts(project, outputs, head, rows, {"w": normal(8), "v": normal(8, seed=1)})


def ranking(project):
    rows = [{"text": sentence(n // 3, 3), "text_pair": sentence(n + 99, 4 + n)} for n in range(36)]
    head = "flat = Flatten(total) logits = MatMul(flat, w)"
    return _texts(project, "float[batch, 1] logits", head, rows, {"w": normal(8, 1)})


def speech_recognition(project):
    import soundfile

    (project.folder / "data/clips").mkdir()
    for number in range(12):
        wave = normal(1600 * (1 + number % 4), seed=number, scale=0.1)
        soundfile.write(project.folder / f"data/clips/{number:02}.wav", wave, 16_000)
    text = """(float[batch, length] wave) => (float[batch, frames, 4] logits) {
        row = Unsqueeze(wave, one)
        found = Conv<strides=[200]>(row, w)
        logits = Transpose<perm=[0, 2, 1]>(found) }"""
    project.give(graph(text, one=ints(1), w=normal(4, 1, 200, scale=0.1)))
    shapes = {"length": [1600, 3200, 4800]}
    return project.model(data="data/clips", classes=["<pad>", "|", "a", "b"], shapes=shapes)


TASKS = {
    make.__name__.replace("_", "-"): make
    for make in (
        classification, embedding, detection, segmentation, depth, image_to_image,
        token_classification, question_answering, ranking, speech_recognition,
    )
}  # fmt: skip


def once(factory, name, make):
    """A folder that the first worker to ask for it fills."""
    base = factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / f"served {name}"
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.with_suffix(".done").exists():
            make(folder)
            folder.with_suffix(".done").touch()
    return folder


def packaged(factory, task):
    """The folder of a task's project, which tests only read."""

    def make(folder):
        project = Project(folder, package={"allow_emulated": True})
        fill = detection_with_nms if task == "detection with NMS" else TASKS[task]
        fill(project).model(task=task.split()[0], accuracy=LOOSE).until("package")

    return once(factory, task, make)


def scored(project, run=None):
    """The raw items, and the answers that validation reads from the reference or from `run`."""
    dataset = project / "models/dataset/net"
    main = json.loads((dataset / "dataset.json").read_text())["sets"][0]
    preprocessing = Preprocessing.load(dataset / "preprocessing")
    task = task_class(preprocessing.task)(preprocessing, dataset / "preprocessing")
    outputs = SampleSet(project / "models/reference/net" / main)
    if run:
        ports = Manifest.load(project / BUNDLE).interface
        outputs = infer_each(run, SampleSet(dataset / main), ports.inputs, ports.outputs, 4)
    found = {sample.number: task.plain(answer) for sample, answer in answers(task, outputs)}
    raw = read_raw(dataset / "items")
    assert len(raw) == len(found) > 6
    assert len({to_json(answer) for answer in found.values()}) > 6
    return list(raw.values()), [found[number] for number in raw]


class SameArray:
    """Equal to an array as a whole, also inside a list."""

    __array_ufunc__ = None

    def __init__(self, array, tolerance):
        self.array, self.tolerance = array, tolerance * (array.dtype.kind == "f")

    def __eq__(self, other):
        is_like = (other.shape, other.dtype) == (self.array.shape, self.array.dtype)
        return is_like and np.allclose(other, self.array, self.tolerance, self.tolerance)


def like(expected, tolerance=1e-4):
    """Equal to an answer, but for the last digits of its floats."""
    if isinstance(expected, np.ndarray):
        return SameArray(expected, tolerance)
    if isinstance(expected, dict):
        return {key: like(value, tolerance) for key, value in expected.items()}
    if isinstance(expected, list):
        return [like(value, tolerance) for value in expected]
    return (
        pytest.approx(expected, tolerance, tolerance) if isinstance(expected, float) else expected
    )


def bucketed(folder, task="embedding"):
    """A packaged project of texts that are mostly short. An embedder's has a fixed length."""
    project = TASKS[task](Project(folder, package={"allow_emulated": True}))
    lengths = {"shapes": {"length": 64}} if task == "embedding" else {}
    return project.model(task=task, accuracy=LOOSE, buckets=3, **lengths).until("package")
