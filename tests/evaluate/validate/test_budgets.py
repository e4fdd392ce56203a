from collections import Counter

import numpy as np
import pytest

from trtforge.core.config.budgets import Budget, limits_for
from trtforge.core.records.origin import Origin
from trtforge.core.samples import Sample
from trtforge.evaluate.validate.classes import ClassCheck
from trtforge.evaluate.validate.discrete import DiscreteCheck
from trtforge.evaluate.validate.findings import Accuracy
from trtforge.evaluate.validate.intervals import paired_change, wilson_interval


def judged(count, lost, **budget):
    right = np.arange(10.0)
    check, accuracy = ClassCheck(limits_for("int8", Budget(**budget)), [right]), Accuracy()
    for index in range(count):
        check.add(
            right[[0, 1, 2, 3, 4, 5, 6, 7, 9, 8]] if index < lost else right,
            right,
            Sample({}, label=9),
        )
    check.finish(accuracy)
    return accuracy


def test_a_top1_budget_is_judged_and_called_undecided_when_samples_are_few():
    within, over, few = (
        judged(5000, 5, max_top1_drop=0.5),
        judged(5000, 50, max_top1_drop=0.5),
        judged(100, 0, max_top1_drop=0.5),
    )
    assert (within.problems, within.undecided, within.top1.change, within.top5.change) == (
        [],
        [],
        -0.1,
        0,
    )
    assert (over.problems[-1], over.undecided) == (
        "Top-1 accuracy drops by 1 points, from 100.0%, and the limit is 0.5.",
        [],
    )
    assert (few.problems, few.undecided) == ([], ["max_top1_drop"])


def test_the_paired_interval_covers_the_true_change():
    random, cells = (
        np.random.default_rng(0),
        [(True, True), (True, False), (False, True), (False, False)],
    )
    tables = random.multinomial(500, [0.75, 0.03, 0.01, 0.21], size=2000).tolist()
    intervals = [paired_change(Counter(dict(zip(cells, t, strict=True)))).interval for t in tables]
    assert 0.93 < np.mean([low <= -2 <= high for low, high in intervals]) < 0.98
    assert wilson_interval(81, 100) == pytest.approx((0.7222, 0.8749), abs=1e-4)


@pytest.mark.parametrize(
    ("origin", "expected", "tied", "wrong"),
    [
        (Origin(kind="index", tensors=["s"], axis=1), [0], [1], [2]),
        (
            Origin(kind="comparison", tensors=["s", "t"]),
            [[True, False, False]],
            [[False, True, False]],
            [[True, False, True]],
        ),
        (
            Origin(kind="rounded", tensors=["v"]),
            np.array([0, 99], "u1"),
            np.array([1, 98], "u1"),
            np.array([255, 99], "u1"),
        ),
        (Origin(kind="exact"), [5] * 999, [5] * 999, [6] + [5] * 998),
    ],
)
def test_a_discrete_output_may_differ_only_where_the_floats_behind_it_tie(
    origin, expected, tied, wrong
):
    reference = {"y": np.array(expected), "s": np.array([[5.001, 5.0, 1.0]]), "t": np.array(5.0)}
    reference["v"] = np.array([0.9, 99.1])
    for actual, fails in ((tied, False), (wrong, True)):
        check = DiscreteCheck("y", limits_for("fp16"), origin, [reference])
        check.add(np.array(actual), Sample(reference))
        assert bool(check.finish()[1]) == fails
