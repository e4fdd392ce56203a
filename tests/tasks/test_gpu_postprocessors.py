"""The postprocessing kernels give the NumPy form's answers, on seeded random outputs."""

import ml_dtypes
import numpy as np
import pytest
from cuda_on_host import on_host_and_gpu
from served import like

from trtforge.core.config.data import IMAGENET, Range
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.runtime.gpu import cuda, kernels
from trtforge.runtime.gpu.workspace import host_view
from trtforge.runtime.tensorrt.runner import Buffer
from trtforge.tasks import task_class
from trtforge.tasks.gpu import masks
from trtforge.tasks.instances import run_lengths
from trtforge.tasks.modalities.images import Frame, ImageEncoder

WIDTH, HEIGHT, CLASSES, BATCH = 96, 64, 3, 5
SIZES = [(96, 64), (150, 61), (33, 70), (48, 32)]  # The batch's last row is padding.
MIN_SCORES = [None, 0.001, 0.5, 0.25]


def make_task(name, roles, resize="letterbox", options=None, **metadata):
    preprocessing = Preprocessing(
        kind="image", task=name, inputs=["x"], sizes=[Range.only(HEIGHT), Range.only(WIDTH)],
        image=IMAGENET.model_copy(update={"resize": resize, "crop_fraction": 1}),
        outputs={role: role for role in roles}, classes=list("ab"), postprocess=options or {},
        metadata=metadata,
    )  # fmt: skip
    return task_class(name)(preprocessing)


def on_gpu(postprocessor, outputs, frames, min_scores):
    stream, buffers = postprocessor.workspace.stream, {}
    for name, array in outputs.items():
        buffer = buffers[name] = Buffer(array.dtype)
        buffer.reshape(array.shape)
        host_view(buffer)[:] = array
        stream.copy(buffer.device.address, buffer.host.address, buffer.size)
        stream.wait()
        buffer.host.bytes[:] = 0xFF
    steps = postprocessor.steps(buffers, frames, min_scores)
    stream.replay(steps + steps)  # The first launch of an engine runs them twice.
    pending = postprocessor.collect()
    return pending and [make() for make in pending]


def both(task, outputs, min_scores=MIN_SCORES, frames=None):
    """The kernels' answers, and the NumPy form's."""
    encoder = ImageEncoder(task.preprocessing, None)
    frames = frames or [encoder.frame(size, print) for size in SIZES]
    min_scores = min_scores if task.has_scored_entries else [None] * len(frames)
    expected = [
        task.answers_from([[{n: a[row : row + 1] for n, a in outputs.items()}]], [[frame]], least)[
            0
        ]
        for row, (frame, least) in enumerate(zip(frames, min_scores, strict=True))
    ]
    postprocessor = task.gpu_postprocessor()(task, cuda.Stream(), 0)
    found = on_gpu(postprocessor, outputs, frames, min_scores)
    assert all(map(postprocessor.agree, found, expected))
    assert not postprocessor.agree(found[0], expected[1])
    return found, expected


def boxes(random, count, box_format="cxcywh"):
    """They cluster, repeat exactly, and pass the input's edges."""
    centres = random.integers(-1, 9, (BATCH, count, 2)) * [WIDTH / 8, HEIGHT / 8]
    centres = centres + random.integers(3, size=centres.shape)
    sides = random.integers(0, 7, (BATCH, count, 2)) * 6.5
    low, high = centres - sides / 2, centres + sides / 2
    pairs = {
        "cxcywh": (centres, sides), "xyxy": (low, high), "xywh": (low, sides),
        "yxyx": (low[..., ::-1], high[..., ::-1]),
    }  # fmt: skip
    return np.concatenate(pairs[box_format], -1)


def scores(random, *shape, logits=False):
    """Many are equal, some are exactly a threshold, and the third image has none over 0.5."""
    if logits:
        values = random.integers(-40, 12, (BATCH, *shape)) / 4 + 0.125
        values[2] = -9
    else:
        values = (random.integers(17, size=(BATCH, *shape)) / 16) ** 2
        values[2] *= 0.4
    return values


def yolo_head(random, count, extras=None, layout="yolov8", dtype="f", logits=False):
    parts = [
        boxes(random, count),
        scores(random, count, CLASSES + (layout == "yolov5"), logits=logits),
    ]
    if layout == "rows":
        classes = random.integers(CLASSES, size=(BATCH, count, 1))
        parts = [boxes(random, count, "xyxy"), scores(random, count, 1), classes]
    head = np.concatenate(parts if extras is None else [*parts, extras], -1).astype(dtype)
    return np.ascontiguousarray(head.swapaxes(1, 2)) if layout == "yolov8" else head


def yolo_task(
    name, layout="yolov8", roles=("boxes",), resize="letterbox", options=None, **metadata
):
    known = {"layout": layout, "box_format": "xyxy" if layout == "rows" else "cxcywh"}
    metadata |= {"count": CLASSES, "transposed": layout == "yolov8", "min_score": 0.25}
    return make_task(name, roles, resize, known | (options or {}), **metadata)


@pytest.mark.parametrize(
    "sources", [("outputs", "boxes", "masks"), ("outputs", "maps"), ("pixels",)], ids=str
)
def test_the_kernels_compile_for_a_gpu(sources):
    assert kernels.compile_for(kernels.read_source(*sources), "8.6").startswith(b"\x7fELF")


@on_host_and_gpu
@pytest.mark.parametrize(
    ("layout", "count", "dtype", "keys"),
    [
        ("yolov8", 1, "f", {}),
        ("yolov8", 700, "f", {}),
        ("yolov8", 5000, "float16", {"options": {"max_iou": 0.3}}),
        ("yolov8", 36_000, "f", {"most_boxes": 40}),
        ("yolov8", 300, ml_dtypes.bfloat16, {"suppresses_any_class": True, "least_score": 0.1}),
        ("yolov8", 300, "f", {"logits": True, "resize": "crop"}),
        ("yolov5", 300, "f", {"options": {"max_iou": 0.5}, "resize": "stretch"}),
        ("rows", 400, "float16", {}),
    ],
)
def test_a_yolo_head_gives_the_same_boxes(device, layout, count, dtype, keys):
    random = np.random.default_rng(count)
    head = yolo_head(random, count, None, layout, dtype, keys.get("logits", False))
    found, expected = both(yolo_task("detection", layout, **keys), {"boxes": head})
    assert found == (like(expected, 1e-6) if "logits" in keys else expected)
    assert (len(found[1]) > 0, found[2]) == (True, [])


@on_host_and_gpu
def test_candidates_past_the_limit_are_left_out_by_both(device, monkeypatch):
    for module in ("gpu.boxes", "detection.decoding"):
        monkeypatch.setattr(f"trtforge.tasks.{module}.MOST_CANDIDATES", 150)
    head = yolo_head(np.random.default_rng(0), 900)
    found, expected = both(yolo_task("detection"), {"boxes": head})
    assert found == expected
    assert 50 < len(found[1]) < 150


@on_host_and_gpu
@pytest.mark.parametrize(
    ("layout", "box_format", "metadata"),
    [
        ("dense", "yxyx", {}),
        ("lists", "xywh", {}),
        ("queries", "cxcywh", {"most_boxes": 100}),
        ("queries", "xyxy", {"no_object": True}),
    ],
)
def test_separate_outputs_give_the_same_boxes(device, layout, box_format, metadata):
    random, count, is_queries = np.random.default_rng(0), 200, layout == "queries"
    width = CLASSES + ("no_object" in metadata)
    outputs = {
        "boxes": (boxes(random, count, box_format) / WIDTH).astype("f"),
        "scores": scores(random, count, width, logits=is_queries).astype("f"),
    }
    if "no_object" in metadata:  # A softmax of other logits may give a tie only by its rounding.
        outputs["scores"] += random.normal(size=outputs["scores"].shape).astype("f")
    if layout == "lists":
        outputs["scores"] = outputs["scores"][..., 0].copy()
        outputs["labels"] = random.integers(90, size=(BATCH, count))
        outputs["count"] = np.int32([[200], [131], [0], [7], [3]])
    options = {"layout": layout, "box_format": box_format, "box_units": "fractions"}
    task = make_task("detection", outputs, "stretch", options, count=CLASSES, **metadata)
    found, expected = both(task, outputs)
    assert found == like(expected, 1e-6)
    assert len(found[1]) > 50


@on_host_and_gpu
@pytest.mark.parametrize(("layout", "values", "logits"), [("yolov8", 3, True), ("rows", 2, False)])
def test_keypoints_are_the_same(device, layout, values, logits):
    random = np.random.default_rng(0)
    head = yolo_head(random, 300, random.normal(30, 40, (BATCH, 300, 5 * values)), layout)
    keys = {"options": {"keypoint_shape": (5, values)}, "keypoint_logits": logits}
    found, expected = both(yolo_task("pose", layout, extra=5 * values, **keys), {"boxes": head})
    assert found == like(expected, 1e-6)
    assert np.shape(found[0][0]["keypoints"]) == (5, 3)


@on_host_and_gpu
@pytest.mark.parametrize(
    ("layout", "resize", "max_iou"),
    [("yolov8", "letterbox", 0.7), ("yolov8", "stretch", 0.2), ("rows", "letterbox", None)],
)
def test_rotated_boxes_are_the_same(device, layout, resize, max_iou):
    random = np.random.default_rng(0)
    head = yolo_head(random, 700, random.uniform(-1, 2.4, (BATCH, 700, 1)), layout)
    keys = {"resize": resize, "options": {"max_iou": max_iou}, "extra": 1}
    found, expected = both(yolo_task("oriented-detection", layout, **keys), {"boxes": head})
    assert found == like(expected, 1e-9)
    assert len(found[1]) > 20


@on_host_and_gpu
@pytest.mark.parametrize(("resize", "room"), [("letterbox", 2**20), ("stretch", 2**10)])
def test_masks_from_prototypes_are_the_same(device, monkeypatch, resize, room):
    monkeypatch.setattr(masks.MaskPostprocessor, "_room", room)
    random = np.random.default_rng(0)
    head = yolo_head(random, 40, random.normal(size=(BATCH, 40, 4)))
    prototypes = random.normal(size=(BATCH, 4, 16, 24)).astype("float16")
    prototypes[:, 0] = 9
    head[:, :, 0] = [48, 32, 200, 200, 1, 0, 0, 1, 0, 0, 0]  # All of the image.
    head[:, :, 1] = [48, 32, 30, 200, 0, 1, 0, 0, 1, 0, 0]  # As tall as it.
    head[:, :, 2] = [48, 32, 30, 30, 0, 0, 1, -1, 0, 0, 0]  # Empty.
    task = yolo_task("instance-segmentation", roles=("boxes", "masks"), resize=resize, extra=4)
    found, expected = both(task, {"boxes": head, "masks": prototypes})
    assert found == expected
    assert all(run_lengths.decode(answer[0]["mask"]).all() for answer in found)
    assert len(found[1]) > 10


@on_host_and_gpu
def test_the_masks_of_queries_are_the_same(device):
    random = np.random.default_rng(0)
    outputs = {
        "boxes": boxes(random, 6).astype("f"),
        "scores": scores(random, 6, CLASSES, logits=True).astype("f"),
        "masks": random.uniform(0, 0.7, (BATCH, 6, 8, 12)).astype("f"),
    }
    options = {"layout": "queries", "box_format": "cxcywh"}
    task = make_task("instance-segmentation", outputs, "stretch", options, mask_level=0.5)
    found, expected = both(task, outputs)
    assert found == like(expected, 1e-6)
    assert len(found[1]) == 6


@on_host_and_gpu
@pytest.mark.parametrize(
    ("shape", "dtype", "metadata"),
    [
        ((7, 16, 24), "f", {}),
        ((16, 24, 7), "float16", {"channels_last": True}),
        ((1, 64, 96), "f", {"level": 0.5}),
        ((32, 48), "int64", {}),
    ],
)
def test_each_pixel_gets_the_same_class(device, shape, dtype, metadata):
    logits = np.random.default_rng(0).integers(3, size=(BATCH, *shape)).astype(dtype)
    found, expected = both(make_task("segmentation", ["logits"], **metadata), {"logits": logits})
    assert found == like(expected)
    assert {answer.dtype for answer in found} == {expected[0].dtype}


@on_host_and_gpu
def test_a_class_that_wins_only_between_cells_is_found_by_both(device):
    logits = np.zeros((BATCH, 4, 8, 12), "f")
    logits[:, 0, :, ::2] = logits[:, 1, :, 1::2] = 10
    logits[:, 2], logits[:, 3] = -1, 7
    found, expected = both(make_task("segmentation", ["logits"]), {"logits": logits})
    assert found == like(expected)
    assert np.unique(expected[0]).tolist() == [0, 1, 3]


@on_host_and_gpu
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("shape", [(HEIGHT, WIDTH), (1, 16, 24)])
def test_depths_are_the_same(device, interpolation, shape):
    task = make_task("depth", ["depth"], interpolation=interpolation)
    frames = [ImageEncoder(task.preprocessing, None).frame(size, print) for size in SIZES]
    frames[0] = Frame((90, 53), (WIDTH, HEIGHT), (90, 53), (0, 0))  # Padded, and not resized.
    depths = np.random.default_rng(0).uniform(1, 9, (BATCH, *shape)).astype("f")
    for ours, theirs in zip(*both(task, {"depth": depths}, frames=frames), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5, strict=True)


@on_host_and_gpu
@pytest.mark.parametrize("dtype", ["f", "float16", ml_dtypes.bfloat16])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_is_left_to_numpy_unless_it_is_padding(device, dtype, value):
    task, head = yolo_task("detection"), yolo_head(np.random.default_rng(0), 700, dtype=dtype)
    postprocessor = task.gpu_postprocessor()(task, cuda.Stream(), 0)
    frames = [ImageEncoder(task.preprocessing, None).frame(size, print) for size in SIZES]
    head[-1] = value
    assert len(on_gpu(postprocessor, {"boxes": head}, frames, MIN_SCORES)) == len(SIZES)
    head[1, -1, -1] = value
    assert on_gpu(postprocessor, {"boxes": head}, frames, MIN_SCORES) is None
