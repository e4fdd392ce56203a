"""The rule for a pass, case by case. `test_answer_properties.py` tries it at random."""

import re

import ml_dtypes
import numpy as np
import pytest
from answer_cases import Case, Classifier, Decoder, Detector, Ranker, Segmenter, Tagger, Unknown

from trtforge.core.config.budgets import Budget, limits_for
from trtforge.core.config.limits import ScoreLimits, Tolerance
from trtforge.runtime.drivers.loop.record import CHOICES, LOGITS

LAYOUTS = ["yolov8", "yolov5", "rows", "dense", "queries", "lists"]


def said(accuracy):
    return " ".join(accuracy.problems)


def with_error(case, share, name="y"):
    """Scaling a score changes no best class, so this error changes no answer."""
    for outputs in case.actual:
        outputs[name] *= 1 + share
    return case


@pytest.mark.parametrize("right", [None, 1])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_invented_boxes_fail(layout, right, tmp_path):
    case = Case(Detector(layout), 40, tmp_path, right=right).spoil(fault="invented")
    assert "of the boxes" in said(case.verdict())


@pytest.mark.parametrize("fault", ["lost", "invented", "moved"])
def test_one_clear_change_among_many_answers_is_named(fault, tmp_path):
    case = Case(Detector("yolov8"), 100, tmp_path).spoil([70], fault=fault)
    assert f" {fault}), the first in item 70" in said(case.verdict())


@pytest.mark.parametrize(
    ("unsteady", "named"), [([], 20), ([20], 70), ([70], 20), ([20, 70], None)]
)
def test_one_change_is_no_fault_where_a_little_noise_makes_it_too(unsteady, named, tmp_path):
    case, shifts = Case(Detector("yolov8"), 100, tmp_path).spoil([20, 70], fault="lost"), []

    def reference(feed):
        at = round(first := feed["x"].flat[0])
        shifts.append(abs(first - at))
        return (case.actual if at in unsteady else case.expected)[at]

    accuracy = case.verdict(reference=reference)
    assert re.findall(r"the first in item (\d+)", said(accuracy)) == ([str(named)] if named else [])
    assert 0 < max(shifts) < 0.02
    assert (accuracy.decisions.changed, accuracy.decisions.ties) == (2, 0)
    assert accuracy.problems  # No evidence excuses an error as large as a lost box of 0.8.


@pytest.mark.parametrize("fault", ["keypoints", "keypoint scores"])
@pytest.mark.parametrize("layout", ["yolov8", "yolov5", "rows"])
def test_columns_that_no_score_reads_are_compared(layout, fault, tmp_path):
    case = Case(Detector(layout, extras=9), 20, tmp_path, right=1)
    assert not case.verdict().problems
    assert "further columns" in said(case.spoil(fault=fault).verdict())


def test_no_score_excuses_a_small_error_in_such_columns(tmp_path):
    case = Case(Detector("yolov8", extras=9), 40, tmp_path, right=1)
    for outputs in case.actual:
        outputs["y"][0, 7:] *= 1.03
    assert "further columns" in said(case.verdict())


def test_a_decoder_that_never_ends_fails(tmp_path):
    accuracy = Case(Decoder(steps=90), 10, tmp_path).spoil(fault="endless").verdict()
    assert accuracy.agreement > 0.98
    assert "loses 10 of the reference's 10 values of class 0 (the end token)" in said(accuracy)


def test_a_token_on_the_edge_may_change(tmp_path):
    case = Case(Decoder(), 6, tmp_path)
    rows = case.expected[0][LOGITS][0, :, 1:].copy()
    rival = 1 + rows[0, 1:].argmin()
    rows[0, rival] = rows[0].max() - 1e-3
    case.expected[0] = case.subject.packed(rows, rows.argmax(1))
    rows[0, rival] += 2e-3
    case.actual[0] = case.subject.packed(rows, case.expected[0][CHOICES][0])
    accuracy = case.verdict()
    assert (accuracy.problems, accuracy.changed_count) == ([], 1)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_segmenter_that_loses_a_small_class_fails(precision, tmp_path):
    case = Case(Segmenter(count=32, side=32), 40, tmp_path)
    for ours, theirs in zip(case.actual, case.expected, strict=True):
        rival = theirs["y"][0, :-1, :2, :2].max(0)
        theirs["y"][0, -1, :2, :2], ours["y"][0, -1, :2, :2] = rival + 0.5, rival - 0.1
    accuracy = case.verdict(precision)
    assert accuracy.agreement > 0.96
    assert "loses 160 of the reference's 160 values of class 31" in said(accuracy)


def test_rounding_that_moves_small_boxes_is_no_tie(tmp_path):
    case = Case(Detector("dense"), 200, tmp_path)
    for outputs in case.expected:
        outputs["y"][..., :2], outputs["y"][..., 2:] = outputs["y"][..., :2] / 4 + 512, 14
    accuracy = case.round(ml_dtypes.bfloat16).verdict("bf16")
    assert accuracy.relative_error < 0.01
    assert accuracy.agreement < 0.85
    assert "The answers agree with the reference's to" in said(accuracy)


@pytest.mark.parametrize("layout", ["rows", "lists"])
def test_two_images_whose_boxes_all_have_the_wrong_class_fail(layout, tmp_path):
    assert Case(Detector(layout), 2, tmp_path).spoil(fault="relabelled").verdict().problems


def test_ties_do_not_excuse_most_answers(tmp_path):
    case = Case(Detector("dense"), 2, tmp_path)
    for ours, theirs in zip(case.actual, case.expected, strict=True):
        theirs["scores"][0, :3], ours["scores"][0, :3] = [0.9, 0.899, 0], [0.899, 0.9, 0]
    assert "Ties excuse no more than 25%" in said(case.verdict())


@pytest.mark.parametrize(("asked", "passes"), [({}, True), ({"max_top1_drop": 1}, False)])
def test_a_tie_is_excused_from_a_default_limit_and_not_from_the_users(asked, passes, tmp_path):
    case = Case(Classifier(), 20, tmp_path, right=1)
    best = case.expected[0]["y"].max()
    rival = case.expected[0]["y"].argmin()
    case.expected[0]["y"][0, rival], case.actual[0]["y"][0, rival] = best - 1e-3, best + 1e-3
    accuracy = case.verdict(tolerance=Tolerance(default=limits_for("fp16", Budget(**asked))))
    assert (accuracy.top1.change, not accuracy.problems) == (-5, passes)


@pytest.mark.parametrize(
    ("count", "right", "error", "passes"),
    [
        (40, 1, 0.03, True),
        (40, None, 0.03, True),
        (4, 1, 0.03, False),  # Too few items.
        (40, 1, 0.06, False),  # Over five times the limit.
    ],
)
def test_scores_overrule_an_error_only_as_evidence(count, right, error, passes, tmp_path):
    accuracy = with_error(Case(Tagger(), count, tmp_path, right=right), error).verdict()
    assert (not accuracy.problems, bool(accuracy.overruled)) == (passes, passes)


def test_a_reference_that_scores_nothing_is_no_evidence(tmp_path):
    case = Case(Detector("dense"), 40, tmp_path, right=1)
    assert with_error(case, -0.03, "scores").verdict().overruled
    case.labels = [[{"box": [600, 600, 610, 610], "class": 0, "crowd": False}]] * 40
    accuracy = case.verdict()
    assert (accuracy.scores["map"].reference, accuracy.overruled) == (0, [])
    assert "relative error" in said(accuracy)


def test_an_unlabelled_ranker_that_loses_its_best_passages_overrules_nothing(tmp_path):
    case = Case(Ranker(), 120, tmp_path)
    for first in range(0, 12, 3):
        for side, order in ((case.expected, [9.01, 9, -9]), (case.actual, [9, 9.01, -9])):
            for outputs, score in zip(side[first:], order, strict=False):
                outputs["y"][:] = score
    assert case.verdict().scores["mrr"].loss == pytest.approx(0.05)
    accuracy = with_error(case, 0.03).verdict()
    assert "relative error" in said(accuracy)
    assert not accuracy.overruled


@pytest.mark.parametrize(("scored", "passes"), [(0.02, True), (0.001, False)])
def test_scores_cover_another_shape_only_for_an_error_like_their_own(scored, passes, tmp_path):
    at_max = with_error(Case(Tagger(), 8, tmp_path, seed=1), 0.03)
    accuracy = with_error(Case(Tagger(), 40, tmp_path), scored).verdict(at_max=at_max)
    assert (not accuracy.problems) == passes


def test_answers_are_compared_at_every_shape(tmp_path):
    at_max = Case(Detector("rows"), 8, tmp_path, seed=1).spoil(fault="relabelled")
    problems = Case(Detector("rows"), 8, tmp_path).verdict(at_max=at_max).problems
    assert problems[0].startswith("At the max shape: The answer agrees")


def peak_of_y(samples):
    return np.mean([sample["outputs"]["y"].max() > 0 for sample in samples])


@pytest.mark.parametrize(
    ("count", "wrong", "passes"), [(60, "y", True), (60, "unread", False), (20, "y", False)]
)
def test_a_metric_is_evidence_only_about_the_outputs_that_it_reads(count, wrong, passes, tmp_path):
    case = Case(Unknown(), count, tmp_path)
    for outputs in (*case.actual, *case.expected):
        outputs["unread"] = outputs["y"].copy()
    tolerance = Tolerance(default=limits_for("fp16"), scores={"metric": ScoreLimits(max_loss=0.01)})
    accuracy = with_error(case, 0.03, wrong).verdict(
        tolerance=tolerance, metric=f"{__name__}:peak_of_y"
    )
    assert (not accuracy.problems) == passes


def test_a_class_that_is_never_kept_fails_however_small_the_error(tmp_path):
    case = Case(Detector("dense"), 60, tmp_path)
    for at, (ours, theirs) in enumerate(zip(case.actual, case.expected, strict=True)):
        theirs["scores"][0, :, 2] = ours["scores"][0, :, 2] = 1e-4
        if at < 6:
            theirs["scores"][0, 9, 2], ours["scores"][0, 9, 2] = 0.27, 0.24
    accuracy = case.verdict("bf16")
    assert said(accuracy) == "The answer loses 6 of the reference's 6 values of class owl."
    assert (accuracy.decisions.changed, accuracy.decisions.ties) == (6, 0)
    assert accuracy.agreement == pytest.approx(1 - 6 / accuracy.decisions.total)


def test_with_no_labels_a_loss_past_its_limit_is_no_evidence(tmp_path):
    case = with_error(Case(Detector("dense"), 100, tmp_path), -0.02, "scores")
    assert case.verdict().overruled
    for ours, theirs in zip(case.actual[:10], case.expected, strict=False):
        theirs["scores"][0, 9, 2], ours["scores"][0, 9, 2] = 0.26, 0.0
    accuracy = case.verdict()
    assert 0.01 < accuracy.scores["map"].loss < 0.05
    assert "relative error" in said(accuracy)
