"""For every task, through the whole verdict: no fault in an answer passes, and roundings do."""

import ml_dtypes
import numpy as np
import pytest
from answer_cases import SUBJECTS, Case

from trtforge import tasks
from trtforge.evaluate.validate import answers

pytestmark = pytest.mark.slow
# These share the detector's comparison of boxes, and are slow to score.
FEWER = dict.fromkeys(("instance-segmentation", "oriented-detection", "pose"), 18)
USUAL = 1 + (1000 - sum(FEWER.values())) // (len(SUBJECTS) - len(FEWER))
CASES = dict.fromkeys(SUBJECTS, USUAL) | FEWER
TOTAL = sum(CASES.values())
TYPES = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16}


def case(task, seed, folder):
    """From 6 to 200 items, few most often. A third has no labels, and a third has poor ones."""
    count = {0: 6, 1: 200}.get(seed) or round(
        6 * (200 / 6) ** np.random.default_rng(seed).random() ** 3
    )
    subject = SUBJECTS[task][seed % len(SUBJECTS[task])]
    return Case(subject, count, folder, seed, right=[None, 0.9, 0.1][seed % 3])


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr(answers, "RESAMPLES", 40)
    monkeypatch.setattr(answers, "SLOW_RESAMPLES", 40)
    monkeypatch.setattr(answers, "SHOWN", 1)


def test_every_task_has_a_subject():
    assert SUBJECTS.keys() == tasks.TASKS.keys()
    assert TOTAL >= 1000


@pytest.mark.parametrize("task", SUBJECTS)
def test_no_fault_in_an_answer_passes(task, tmp_path):
    passed = []
    for seed in range(CASES[task]):
        found = case(task, seed, tmp_path)
        count = len(found.actual)
        spoiled = found.random.permutation(count)[: found.random.choice([1, 2, count // 2, count])]
        precision = found.random.choice(["fp32", "fp16", "bf16", "int8"])
        if not found.spoil(spoiled).verdict(precision).problems:
            passed.append((seed, str(precision), count, len(spoiled)))
    assert passed == []


def test_under_one_in_a_hundred_clean_roundings_fails(tmp_path):
    failed = []
    for task in SUBJECTS:
        for seed in range(CASES[task]):
            precision = list(TYPES)[seed // 3 % 2]
            if (
                problems := case(task, seed, tmp_path)
                .round(TYPES[precision])
                .verdict(precision)
                .problems
            ):
                failed.append((task, seed, precision, problems[0]))
    print(f"{len(failed)} of {TOTAL} failed: {failed}")
    assert len(failed) < TOTAL / 100, failed
