"""Made-up outputs for every task, faults that change their answers, and the verdict on both.

No model runs here. Outputs go straight to `Validator.judge_recording`, as an engine's do.
"""

import copy
import dataclasses
from types import SimpleNamespace

import numpy as np
from tokenizers import Tokenizer, models

from trtforge.core.batching import Input, Interface, Output
from trtforge.core.config.budgets import limits_for
from trtforge.core.config.limits import Tolerance
from trtforge.core.records.dataset import DatasetInfo
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.core.samples import Sample, SampleSet
from trtforge.evaluate.validate.records import ReferenceInfo
from trtforge.evaluate.validate.validator import Recording, Validator
from trtforge.runtime.drivers.loop.record import CHOICES, LOGITS, NO_TOKEN, TOKENS
from trtforge.tasks import task_class
from trtforge.tasks.readers.label_images import packed
from trtforge.tasks.task import softmax

SIDE = 640
FRAME = [[SIDE, SIDE], [SIDE, SIDE], [SIDE, SIDE], [0, 0]]
PIXEL = np.array([0, 0.5, 1], "f").reshape(1, 3, 1, 1)
PORT = Input(
    dtype="float32", batch_axis=0, min_shape=PIXEL.shape, shape=PIXEL.shape, max_shape=PIXEL.shape
)


def logits_for(random, chosen, count, lead=6.0):
    """Rows in which the chosen class mostly leads clearly, and now and then barely does."""
    rows = random.normal(0, 1, (len(chosen), count))
    is_sure = random.random(len(chosen)) < 0.8
    is_sure[0] = True
    rows[np.arange(len(chosen)), chosen] += np.where(
        is_sure, lead, random.uniform(0, 3, len(chosen))
    )
    return rows.astype("f")


def swap_best(row, other):
    """Give the best score to another class."""
    best = row.argmax()
    row[[best, other]] = row[[other, best]]


class Subject:
    """`item` makes one item's outputs and what decoding must know. `spoil` changes its answer."""

    task, kind, classes, outputs, found, postprocess = None, "text", [], {}, {}, {}
    group_size = 1

    def preprocessing(self):
        return Preprocessing(
            kind=self.kind,
            inputs=["x"],
            task=self.task,
            classes=self.classes,
            outputs=self.outputs,
            metadata=self.found,
            postprocess=self.postprocess,
        )

    def label(self, task, answer):
        """The label by which this answer is right."""
        return next(iter(task.as_labels(lambda: [answer])))


class Classifier(Subject):
    task = "classification"

    def item(self, random):
        return {"y": logits_for(random, random.integers(10, size=1), 10)}, None

    def spoil(self, outputs, random):
        swap_best(outputs["y"][0], outputs["y"].argmin())


class Embedder(Subject):
    task = "embedding"

    def item(self, random):
        return {"y": random.normal(size=(1, 32)).astype("f")}, None

    def spoil(self, outputs, random):
        outputs["y"] = np.roll(outputs["y"], random.integers(1, 32))


class Unknown(Embedder):
    task = "other"


class Regressor(Subject):
    task, outputs = "regression", {"scores": "y"}

    def __init__(self, count):
        self.count = count

    def item(self, random):
        return {"y": random.normal(0, 3, (1, self.count)).astype("f")}, None

    def spoil(self, outputs, random):
        outputs["y"][0, random.integers(self.count)] += 12


class MultiLabeller(Subject):
    """The first class is surely true, and the second surely false."""

    task, outputs = "multi-label-classification", {"scores": "y"}

    def __init__(self, logits):
        self.found = {"logits": logits}

    def item(self, random):
        row = np.float32([[5, -5, *random.normal(-1, 3, 4)]])
        return {"y": row if self.found["logits"] else 1 / (1 + np.exp(-row))}, None

    def spoil(self, outputs, random):
        row, at = outputs["y"][0], random.integers(2)
        row[at] = row[1 - at]


class Detector(Subject):
    """Three objects among 16 candidates. A fourth candidate is near the bar."""

    task, kind, classes = "detection", "image", ["cat", "dog", "owl"]
    outputs, rows = {"boxes": "y"}, 16

    def __init__(self, layout, extras=0):
        self.layout, self.extras = layout, extras
        self.postprocess = {"layout": layout, "box_format": "xywh", "box_units": "pixels"}
        self.found = {"logits": False, "count": 3, "no_object": False}
        self.found["transposed"] = layout == "yolov8"
        if layout in ("queries", "dense", "lists"):
            self.outputs = {"boxes": "y", "scores": "scores"}
        if layout == "lists":
            self.outputs |= {"labels": "labels"}

    def item(self, random):
        corners = np.array([(x, y) for x in range(4) for y in range(4)]) * 150.0
        boxes = np.hstack(
            [corners + random.uniform(0, 9, corners.shape), random.uniform(90, 130, corners.shape)]
        )
        scores = random.uniform(1e-4, 9e-4, (self.rows, 3))
        best = [*sorted(random.uniform(0.8, 0.98, 3), reverse=True), random.uniform(0.2, 0.3)]
        scores[np.arange(4), random.integers(3, size=4)] = best
        # Keypoints, each of which is two coordinates and a score.
        extras = random.uniform(0, 1, (self.rows, self.extras)) * np.resize(
            [SIDE, SIDE, 1], self.extras
        )
        return self.packed(random.permutation(boxes), scores, extras), FRAME

    def packed(self, boxes, scores, extras):
        best, labels = scores.max(1, keepdims=True), scores.argmax(1)[:, None]
        outputs = {
            "yolov8": {"y": np.hstack([boxes, scores, extras]).T},
            "yolov5": {"y": np.hstack([boxes, np.ones_like(best), scores, extras])},
            "rows": {"y": np.hstack([boxes, best, labels, extras])},
            "dense": {"y": boxes, "scores": scores},
            "queries": {"y": boxes, "scores": np.log(scores / (1 - scores))},
            "lists": {"y": boxes, "scores": best[:, 0], "labels": labels[:, 0]},
        }[self.layout]
        return {name: array[None].astype("f") for name, array in outputs.items()}

    def unpacked(self, outputs):
        from trtforge.tasks.detection.layouts import candidates

        boxes, scores, labels, extras, _ = candidates(
            task_class(self.task)(self.preprocessing()), outputs
        )
        if labels is not None:
            scores = np.where(labels[:, None] == np.arange(3), scores, 1e-5)
        return boxes.copy(), scores.copy(), extras[:, : self.extras].copy()

    def spoil(self, outputs, random, fault=None):
        boxes, scores, extras = self.unpacked(outputs)
        faults = ["lost", "invented", "relabelled", "moved"] + ["keypoints"] * bool(self.extras)
        one = random.integers(3)
        match fault or random.choice(faults):
            case "lost":
                scores[one] = 1e-4
            case "invented":
                scores[5 : 5 + (3 if fault else 1), one] = 0.8
            case "relabelled":
                scores[:3] = np.roll(scores[:3], 1, 1) if fault else scores[:3]
                scores[one] = scores[one] if fault else np.roll(scores[one], 1)
            case "moved":
                boxes[one, :2] = (boxes[one, :2] + 300) % 600
            case "keypoints":
                extras[:] = 0
            case "keypoint scores":
                extras[:, 2::3] = 1 - extras[:, 2::3]
        outputs |= self.packed(boxes, scores, extras)

    def label(self, task, answer):
        return [
            {"box": row[:4].tolist(), "class": int(row[5]), "crowd": False}
            | task.label_fields(row, answer)
            for row in answer.rows[:3]
        ]


class Poser(Detector):
    """Each object has three keypoints."""

    task = "pose"

    def __init__(self, layout):
        super().__init__(layout, extras=9)
        self.postprocess["keypoint_shape"] = [3, 3]

    def spoil(self, outputs, random, fault=None):
        if (fault := fault or random.choice(["keypoint", "keypoint scores", ""])) != "keypoint":
            return super().spoil(outputs, random, fault)
        boxes, scores, extras = self.unpacked(outputs)
        at = random.integers(3), 3 * random.integers(3)
        extras[at] = (extras[at] + SIDE / 2) % SIDE
        outputs |= self.packed(boxes, scores, extras)


class RotatedDetector(Detector):
    task = "oriented-detection"

    def __init__(self, layout):
        super().__init__(layout, extras=1)

    def item(self, random):
        outputs, about = super().item(random)
        boxes, scores, extras = self.unpacked(outputs)
        return self.packed(boxes, scores, extras / SIDE), about

    def spoil(self, outputs, random, fault=None):
        if (fault or random.choice(["angle", "box"])) != "angle":
            faults = ["lost", "invented", "relabelled", "moved"]
            return super().spoil(outputs, random, fault or random.choice(faults))
        boxes, scores, extras = self.unpacked(outputs)
        extras[random.integers(3)] += 1
        outputs |= self.packed(boxes, scores, extras)


class InstanceSegmenter(Detector):
    """Its masks are stripes: made from four prototypes, or one for each query."""

    task, grid = "instance-segmentation", 32

    def __init__(self, layout):
        super().__init__(layout, extras=0 if layout == "queries" else 4)
        self.outputs = self.outputs | {"masks": "masks"}

    def item(self, random):
        outputs, _ = super().item(random)
        boxes, scores, extras = self.unpacked(outputs)
        phases = random.uniform(0, 6, (self.extras or self.rows, 1, 1))
        stripes = 5 * np.sin(np.arange(self.grid) * 1.5 + phases).repeat(self.grid, 1)
        weights = extras / extras.max(0, initial=1e-9) - 0.5
        # A small image's masks are quick to make. Rounding a box must not cut off a pixel of one.
        frame, boxes = [[SIDE // 8] * 2, *FRAME[1:]], boxes // 4 * 4
        return self.packed(boxes, scores, weights) | {"masks": stripes[None].astype("f")}, frame

    def spoil(self, outputs, random, fault=None):
        faults = ["lost", "invented", "relabelled", "moved", "mask", "mask", "planes"]
        boxes, scores, extras = self.unpacked(outputs)
        match fault or random.choice(faults):
            case "planes":
                outputs["masks"] = np.roll(outputs["masks"], 2, 3)
            case "mask" if self.extras:
                extras[random.integers(3)] *= -1
                outputs |= self.packed(boxes, scores, extras)
            case "mask":
                outputs["masks"][0, random.integers(3)] *= -1
            case other:
                super().spoil(outputs, random, other)


class Segmenter(Subject):
    """Four squares of common classes, and a small object of the last class."""

    task, kind, outputs = "segmentation", "image", {"logits": "y"}

    def __init__(self, count=8, side=12):
        self.count, self.side = count, side
        self.found = {"count": count, "channels_last": False}

    def item(self, random):
        half = self.side // 2
        mask = random.integers(self.count - 1, size=(2, 2)).repeat(half, 0).repeat(half, 1)
        mask[:2, :2] = self.count - 1
        rows = logits_for(random, mask.ravel(), self.count).reshape(self.side, self.side, -1)
        rows[..., -1] = -2
        rows[:2, :2, -1] = rows[:2, :2].max(2) + 4
        frame = [[self.side] * 2] * 3 + [[0, 0]]
        return {"y": rows.transpose(2, 0, 1)[None].copy()}, frame

    def spoil(self, outputs, random):
        planes = outputs["y"][0]
        match random.integers(3):
            case 0:
                planes[-1, :2, :2] = -2
            case 1:
                planes[-1, -2:, -2:] = planes.max() + 1
            case 2:
                planes[:] = np.roll(planes, 3, 2)

    def label(self, task, answer):
        return answer


class DepthEstimator(Subject):
    """A slope with bumps, in a padded input. Inverse depth is 0 in the sky."""

    task, kind, outputs = "depth", "image", {"depth": "y"}
    frame = [[20, 14], [16, 12], [14, 10], [0, 0]]

    def __init__(self, depth_type):
        self.postprocess = {"depth_type": depth_type}

    def item(self, random):
        depths = np.linspace(1, 5, 12)[:, None] + random.uniform(0, 2, (12, 16))
        depths[0] *= self.postprocess["depth_type"] != "inverse"
        return {"y": depths[None].astype("f")}, self.frame

    def spoil(self, outputs, random):
        """A scale, a shift, a small hole, a mirror, and the last row that is no padding."""
        depths = outputs["y"][0]
        match random.integers(5):
            case 0:
                depths *= 1.8
            case 1:
                depths += 3
            case 2:
                depths[7:9, 4:6] = 0
            case 3:
                depths[:] = depths[::-1]
            case 4:
                depths[9] = 0

    def label(self, task, answer):
        return packed(1 / (answer + 1) if self.postprocess["depth_type"] == "inverse" else answer)


class Upscaler(Subject):
    task, kind, outputs = "image-to-image", "image", {"image": "y"}
    found = {"upscale": 2, "output_range": [0, 1]}
    frame = [[6, 5], [8, 8], [6, 5], [0, 0]]

    def item(self, random):
        pixels = random.uniform(0, 0.4, (1, 3, 16, 16)) + np.reshape([0, 0.3, 0.6], (3, 1, 1))
        return {"y": pixels.astype("f")}, self.frame

    def spoil(self, outputs, random):
        """The colours' order, a lost colour, a white speck, a mirror, and the last column."""
        pixels = outputs["y"][0]
        match random.integers(5):
            case 0:
                pixels[:] = pixels[::-1]
            case 1:
                pixels[2] = 0
            case 2:
                pixels[:, 4, 4] = 1
            case 3:
                pixels[:] = pixels[:, ::-1]
            case 4:
                pixels[..., 11] = 0

    def label(self, task, answer):
        return packed(answer)


class Tagger(Subject):
    task, outputs = "token-classification", {"logits": "y"}
    classes = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]

    def item(self, random):
        tags = [random.choice([1, 3]), *random.choice(5, 11, p=[0.6, 0.1, 0.1, 0.1, 0.1])]
        rows = logits_for(random, tags, 5)
        rows[5] = [6, 0, -1, 1, 0]
        words = [[at, 3 * at, 3 * at + 2] for at in range(12)]
        return {"y": rows[None]}, {"words": words, "text": "ab " * 12}

    def spoil(self, outputs, random):
        rows = outputs["y"][0]
        at, tag = [(0, 0), (0, 4 - rows[0].argmax()), (5, 1)][random.integers(3)]
        swap_best(rows[at], tag)


class Reader(Subject):
    task, outputs = "question-answering", {"start": "start", "end": "end"}

    def item(self, random):
        first, is_sure = random.integers(1, 8), random.random() < 0.8
        outputs = {
            role: logits_for(random, [first + n], 17, 6 if is_sure else 2)
            for n, role in enumerate(("start", "end"))
        }
        context = "".join(f"w{letter} " for letter in "abcdefghijklmnop")
        offsets = [[3 * at, 3 * at + 2] for at in range(16)]
        return outputs, {"places": list(range(17)), "offsets": offsets, "context": context}

    def spoil(self, outputs, random):
        for role in ("start", "end"):
            row = outputs[role][0]
            row[:] = np.minimum(row, 1)
            row[13] = 7


class Ranker(Subject):
    task, outputs, group_size = "ranking", {"score": "y"}, 3

    def item(self, random):
        return {"y": random.normal(0, 4, (1, 1)).astype("f")}, "a passage"

    def spoil(self, outputs, random):
        outputs["y"] = np.float32([[-12 if outputs["y"] > 0 else 12]])

    def label(self, task, answer):
        return int(np.clip(answer / 2 + 3, 0, 6))


class Transcriber(Subject):
    task, kind, outputs = "speech-recognition", "audio", {"logits": "y"}
    classes = ["<blank>", "|", *"abcdef"]

    def item(self, random):
        frames = np.ravel([[*random.integers(2, 8, size=2), 0, 1] for _ in range(8)])
        return {"y": logits_for(random, frames, 8)[None]}, [0, 1]

    def spoil(self, outputs, random):
        rows = outputs["y"][0]
        wanted = [[0, 0], [rows[0, 2:].argmin() + 2], [rows[0].argmax(), 1, 2, 1]][
            random.integers(3)
        ]
        rows[: len(wanted)] = 7 * np.eye(8)[wanted]


class LineReader(Transcriber):
    task, kind = "text-recognition", "image"
    classes = ["<blank>", " ", *"abcdef"]

    def __init__(self, logits):
        self.found = {"logits": logits}

    def item(self, random):
        outputs, _ = super().item(random)
        return {"y": self.scores(outputs["y"])}, [0, 128]

    def scores(self, logits):
        return logits if self.found["logits"] else softmax(logits)

    def spoil(self, outputs, random):
        """The first character is lost, becomes another, or is doubled."""
        rows = outputs["y"][0]
        first, other = rows[0].argmax(), rows[0, 2:].argmin() + 2
        wanted = [[0, 0], [other], [first, 0, first, other]][random.integers(3)]
        rows[: len(wanted)] = self.scores(7 * np.eye(8)[wanted])


class Decoder(Subject):
    """Token 0 ends an answer."""

    task, found = "generation", {"end_tokens": [0]}
    outputs = {name: name for name in (TOKENS, LOGITS, CHOICES)}
    words = ["end", *(f"w{letter}" for letter in "abcdefghijklmno")]

    def __init__(self, steps=12):
        self.steps = steps

    def item(self, random):
        wanted = random.integers(1, 16, size=self.steps)
        rows = logits_for(random, wanted, 16)
        rows[:, 0] = -3
        rows[random.integers(self.steps - 3, self.steps), 0] = 10
        return self.packed(rows, rows.argmax(1)), None

    def packed(self, rows, forced):
        logs = rows - np.log(np.exp(rows).sum(1, keepdims=True))
        choices = rows.argmax(1)
        tokens = np.where(np.cumsum(choices == 0) - (choices == 0), NO_TOKEN, choices)
        logs = np.hstack([np.take_along_axis(logs, forced[:, None], 1), logs]).astype("f")
        return {TOKENS: tokens[None], CHOICES: choices[None], LOGITS: logs[None]}

    def spoil(self, outputs, random, fault=None):
        rows, forced = outputs[LOGITS][0, :, 1:].copy(), outputs[CHOICES][0]
        logits = outputs[LOGITS]
        match fault or random.choice(["endless", "early", "relabelled"]):
            case "endless":
                rows[:, 0] = -20
            case "early":
                swap_best(rows[0], 0)
            case "relabelled":
                swap_best(rows[0], 1 + rows[0, 1:].argmin())
        outputs |= self.packed(rows, forced)
        if fault or random.random() < 0.5:  # The fault is in the choice, and the logits are right.
            outputs[LOGITS] = logits

    def rounded(self, outputs, dtype):
        rows = outputs[LOGITS][0, :, 1:].astype(dtype).astype("f")
        return self.packed(rows, outputs[CHOICES][0])

    def label(self, task, answer):
        return answer.text


class LoopedTranscriber(Decoder):
    task, kind = "speech-recognition", "audio"


class LoopedLineReader(Decoder):
    task, kind = "text-recognition", "image"


SUBJECTS = {
    "classification": [Classifier()],
    "embedding": [Embedder()],
    "other": [Unknown()],
    "regression": [Regressor(1), Regressor(3)],
    "multi-label-classification": [MultiLabeller(True), MultiLabeller(False)],
    "detection": [
        *map(Detector, ("yolov8", "yolov5", "rows", "dense", "queries", "lists")),
        *(Detector(layout, extras=9) for layout in ("yolov8", "rows")),
    ],
    "instance-segmentation": [*map(InstanceSegmenter, ("yolov8", "rows", "queries"))],
    "pose": [Poser("yolov8"), Poser("rows")],
    "oriented-detection": [RotatedDetector("yolov8"), RotatedDetector("rows")],
    "segmentation": [Segmenter()],
    "depth": [*map(DepthEstimator, ("metric", "relative", "inverse", "inverse"))],
    "image-to-image": [Upscaler()],
    "token-classification": [Tagger()],
    "question-answering": [Reader()],
    "ranking": [Ranker()],
    "speech-recognition": [Transcriber(), LoopedTranscriber()],
    "text-recognition": [*map(LineReader, (True, False)), *map(LoopedLineReader, (8, 12))],
    "generation": [Decoder()],
}


class Case:
    """A subject's reference outputs in `expected`, and a copy of them to spoil in `actual`."""

    def __init__(self, subject, count, folder, seed=0, right=None):
        """With `right`, items have labels, by which the reference is right in that share."""
        self.subject, self.folder = subject, folder
        self.random = np.random.default_rng([seed, count])
        items = [subject.item(self.random) for _ in range(count)]
        self.expected, self.abouts = ([item[side] for item in items] for side in (0, 1))
        self.actual, self.preprocessing = copy.deepcopy(self.expected), subject.preprocessing()
        (folder / "preprocessing").mkdir(parents=True, exist_ok=True)
        if words := getattr(subject, "words", None):
            vocabulary = {word: number for number, word in enumerate(words)}
            Tokenizer(models.WordLevel(vocabulary, "end")).save(
                f"{folder}/preprocessing/tokenizer.json"
            )
        self.task = task_class(subject.task)(self.preprocessing, folder / "preprocessing")
        has_labels = right is not None and subject.task not in ("embedding", "other")
        self.labels = [self._label(at, right) if has_labels else None for at in range(count)]

    def _label(self, at, right):
        outputs = self.expected[at]
        if self.random.random() >= right:
            outputs = self.subject.item(self.random)[0]
        if self.subject.task == "classification":
            return int(outputs["y"].argmax())
        label = self.subject.label(self.task, self.task.decode([outputs], [self.abouts[at]]))
        return _packed_mask(label) if self.subject.task == "segmentation" else label

    def round(self, dtype):
        """What an engine would give that did nothing wrong but to round its outputs."""
        for at, outputs in enumerate(self.expected):
            if isinstance(self.subject, Decoder):
                self.actual[at] = self.subject.rounded(outputs, dtype)
            else:
                self.actual[at] = {n: a.astype(dtype).astype("f") for n, a in outputs.items()}
        return self

    def spoil(self, items=None, **fault):
        for at in range(len(self.actual)) if items is None else items:
            self.subject.spoil(self.actual[at], self.random, **fault)
        return self

    def verdict(self, precision="fp16", tolerance=None, metric=None, at_max=None, reference=None):
        """`at_max` is another case, whose outputs stand for those at the largest shape.

        `reference` gives the outputs for an input, whose first value is the item's number.
        """
        sets = {"evaluation": self} | ({"max": at_max} if at_max else {})
        for name, case in sets.items():
            pixels = [{"x": at + PIXEL} for at in range(len(case.actual))]
            for part, arrays in (
                ("", pixels),
                ("reference", case.expected),
                ("actual", case.actual),
            ):
                SampleSet(self.folder / part / name).write(case._samples(arrays))
        data = DatasetInfo(
            data="made up",
            inputs={},
            sets=list(sets),
            evaluation_samples=len(self.actual),
            calibration_samples=0,
            labelled=self.labels[0] is not None,
            task=self.subject.task,
            scoring=self.preprocessing if self.preprocessing.outputs else None,
            classes=self.preprocessing.classes,
            notes=[],
        )
        outputs = dict.fromkeys(self.expected[0], Output(batch_axis=0))
        scores = "y" if self.subject.task == "classification" else None
        ReferenceInfo(dataset=data, outputs=[*outputs], scores=scores).save(
            self.folder / "reference"
        )
        validator = Validator(
            self.folder,
            self.folder / "reference",
            Interface(inputs={"x": PORT} if reference else {}, outputs=outputs),
            1,
            tolerance or Tolerance(default=limits_for(precision)),
            metric,
            reference and SimpleNamespace(whole=lambda interface: reference),
        )
        return validator.judge_recording(Recording(self.folder / "actual", []))

    def _samples(self, arrays):
        for at, own in enumerate(arrays):
            sample = Sample(own, f"item {at}", self.labels[at], at, about=self.abouts[at])
            size = self.subject.group_size
            yield dataclasses.replace(sample, group=f"group {at // size}" if size > 1 else "")


def _packed_mask(mask):
    import base64
    import io

    from PIL import Image

    Image.fromarray(mask).save(packed := io.BytesIO(), "PNG")
    return base64.b64encode(packed.getvalue()).decode()
