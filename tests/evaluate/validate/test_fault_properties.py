"""Across kinds of output, scales and offsets: a fault that changes an answer never passes, and a
rounding that changes none hardly ever fails.

An answer is what a user would read: a top class, a mask, which box is where, the nearest
neighbour, or a value to within a quarter of its spread.
"""

from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import pytest

from trtforge.core.config.budgets import limits_for
from trtforge.core.config.limits import Tolerance
from trtforge.core.records.dataset import DatasetInfo
from trtforge.core.records.origin import Origin
from trtforge.core.samples import Sample
from trtforge.evaluate.validate.compare import compare
from trtforge.evaluate.validate.floats import FloatCheck
from trtforge.evaluate.validate.records import ReferenceInfo

SAMPLES = 24
TYPES = {"fp32": np.float32, "fp16": np.float16, "bf16": ml_dtypes.bfloat16}


@dataclass
class Subject:
    """`clean` is in units of its own spread. The model gives `offset + scale * clean`."""

    clean: np.ndarray
    answer: object
    task: str | None = None
    output: object = None
    origin: Origin | None = None
    offsets: object = field(default=1.0)


def logits(random):
    clean = random.normal(size=(SAMPLES, 1, random.choice([2, 10, 100])))
    own = random.uniform(0.5, 1.5, (SAMPLES, 1, 1)) if random.random() < 0.3 else 1.0
    return Subject(clean, lambda y: y.argmax(-1), "classification", offsets=own)


def token_scores(random):
    return Subject(random.normal(size=(SAMPLES, 1, 12, 5)), lambda y: y.argmax(-1))


def binary_mask(random):
    clean = random.normal(-1, 0.1, (SAMPLES, 1, 32, 32))
    for image, side in zip(clean, random.integers(1, 6, SAMPLES), strict=True):
        image[0, 4 : 4 + side, 9 : 9 + side] += 2
    origin = Origin(kind="comparison", tensors=["scores", "threshold"])
    return Subject(clean, lambda y: y > 0, output=lambda y, zero: y > zero, origin=origin)


def class_mask(random):
    clean = random.normal(0, 0.1, (SAMPLES, 1, 4, 16, 16))
    clean[:, :, 0] += 1
    for image, rare in zip(clean, random.integers(1, 4, SAMPLES), strict=True):
        image[0, rare, 2:5, 3:6] += 2
    origin = Origin(kind="index", tensors=["scores"], axis=1)
    return Subject(clean, lambda y: y.argmax(2), output=lambda y, _: y.argmax(2), origin=origin)


def boxes(random):
    corner = random.normal(size=(SAMPLES, 1, 10, 2))
    clean = np.concatenate([corner, corner + random.uniform(1, 2, corner.shape)], -1)

    def answer(y):
        low, high = np.maximum(y[..., :2], clean[..., :2]), np.minimum(y[..., 2:], clean[..., 2:])
        areas = [(b[..., 2:] - b[..., :2]).clip(0).prod(-1) for b in (y, clean)]
        shared = (high - low).clip(0).prod(-1)
        return shared > 0.5 * (sum(areas) - shared)

    return Subject(clean, answer)


def embeddings(random):
    clean = random.normal(size=(SAMPLES, 1, 32))
    common = random.normal(size=32) if random.random() < 0.5 else 1.0
    gallery = clean[:, 0]

    def answer(y):
        return ((y - gallery[None]) ** 2).sum(-1).argmin(-1)

    return Subject(clean, answer, "embedding", offsets=common)


def regression(random):
    clean = random.normal(size=(SAMPLES, 1, random.choice([1, 3])))
    one_target = np.eye(clean.shape[-1])[0] if random.random() < 0.5 else 1.0
    return Subject(clean, lambda y: np.abs(y - clean).mean(0) < 0.25, offsets=one_target)


KINDS = [logits, token_scores, binary_mask, class_mask, boxes, embeddings, regression]


def spoil(clean, random):
    """One of the ways in which engines go wrong."""
    y, one, last = clean.copy(), random.integers(SAMPLES), clean.shape[-1]
    match random.integers(10):
        case 0:
            y = np.roll(y, 1, 0)
        case 1:
            y[one] = y[one - 1]
        case 2:
            y[one] = 0
        case 3:
            y[..., random.integers(last)] = 0
        case 4:
            y = np.roll(y, 1, -1)
        case 5:
            y += random.normal(0, random.uniform(0.6, 2), y.shape)
        case 6:
            y = y.clip(max=np.median(y))
        case 7:
            y[:] = y.mean(0)
        case 8:
            y[one] = y[one].clip(max=np.median(y[one]))
        case 9:
            y[..., random.integers(last)] += random.choice([-3, 3])
    return y


def judge(seed, faulty):
    """Whether an answer changed, and whether the cell passed. None for a case that says nothing."""
    random = np.random.default_rng([seed, faulty])
    subject = KINDS[seed % len(KINDS)](random)
    precision = random.choice(["fp32", "fp16", "bf16", "int8"] if faulty else list(TYPES))
    scale = 10 ** random.uniform(-3, 3)
    zero = subject.offsets * scale * random.choice([0, -1, 1]) * 10 ** random.uniform(-3, 3)
    zero = np.float32(zero).astype("d")
    expected = (zero + scale * subject.clean).astype("f")
    if faulty:
        actual = (zero + scale * spoil(subject.clean, random)).astype("f")
    elif np.abs(expected).max() > 6e4:
        return None
    else:
        actual = expected.astype(TYPES[precision]).astype("f")
    before, after = ((each.astype("d") - zero) / scale for each in (expected, actual))
    changed = not np.array_equal(subject.answer(before), subject.answer(after))
    # A rounding is clean if it leaves the values, too, as good as the precision promises.
    if not faulty and np.abs(after - before).max() > limits_for(precision).relative_error:
        return None

    def samples(values):
        outputs = subject.output(values, np.float32(zero)) if subject.output else values
        behind = {"threshold": np.float32(zero)} if subject.output else {}
        pairs = enumerate(zip(outputs, values, strict=True))
        return [Sample({"y": y, "scores": v, **behind}, number=n) for n, (y, v) in pairs]

    data = {"data": "", "inputs": {}, "sets": [], "evaluation_samples": 0, "calibration_samples": 0}
    info = ReferenceInfo(
        dataset=DatasetInfo(**data, labelled=False, task=subject.task, classes=[], notes=[]),
        outputs=["y"],
        origins={"y": subject.origin} if subject.origin else {},
        scores="y" if subject.task == "classification" else None,
    )
    tolerance = Tolerance(default=limits_for(precision))
    return changed, not compare(samples(actual), samples(expected), info, tolerance).problems


def cases(kind, faulty, count):
    """The seeds that passed, among the first `count` whose answer changed, or did not."""
    found = {}
    for seed in range(KINDS.index(kind), 10**5, len(KINDS)):
        if (verdict := judge(seed, faulty)) and verdict[0] == faulty:
            found[seed] = verdict[1]
        if len(found) == count:
            return found
    raise AssertionError("too few cases")


@pytest.mark.parametrize("kind", KINDS)
def test_no_fault_that_changes_an_answer_passes(kind):
    assert [seed for seed, passed in cases(kind, True, 150).items() if passed] == []


@pytest.mark.parametrize("kind", KINDS)
def test_under_one_in_a_hundred_clean_roundings_fails(kind):
    assert len([seed for seed, passed in cases(kind, False, 150).items() if not passed]) <= 1


@pytest.mark.parametrize(("score_error", "passes"), [(0.001, True), (0.1, False)])
def test_in_samples_that_are_all_alike_a_small_value_has_no_fine_scale(score_error, passes):
    expected = np.float32([[120, 40, 600, 380, 0.5, 0.001]])
    check = FloatCheck("y", limits_for("fp16"))
    for number in range(SAMPLES):
        check.add(expected + score_error * (expected < 1), Sample({"y": expected}, number=number))
    assert (not check.finish()[1]) == passes


@pytest.mark.parametrize(
    ("spread", "error", "remarks"), [(0.01, 0.02, True), (0.01, 0.5, False), (1, 0.2, False)]
)
def test_a_failure_names_samples_that_are_nearly_alike_as_its_cause(spread, error, remarks):
    """One channel is off. Only the first error would pass on samples that differ more."""
    random, check = np.random.default_rng(0), FloatCheck("y", limits_for("fp16"))
    shared = np.resize([1.0, -1.0], 400)
    for number in range(SAMPLES):
        expected = np.float32([shared + random.normal(0, spread, 400)])
        actual = expected + error * (np.arange(400) == 7)
        check.add(actual, Sample({"y": expected}, number=number))
    (problem,) = check.finish()[1]
    assert ("from sample to sample by only 0.0098 of its size" in problem) == remarks, problem
    assert ("`data` is as varied" in problem) == remarks
