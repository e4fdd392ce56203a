"""Judging the results of a whole call, with each module's graph in ONNX Runtime."""

import numpy as np
import pytest
import tiny_programs as tiny
import torch
from PIL import Image

from trtforge.compiler.graph import files
from trtforge.compiler.graph.session import Session
from trtforge.core.config.budgets import limits_for
from trtforge.core.config.limits import ScoreLimits, Tolerance
from trtforge.core.config.timing import Benchmark
from trtforge.evaluate.calls.judge import CallJudge
from trtforge.evaluate.calls.modules import leave_in_pytorch
from trtforge.evaluate.calls.records import ModuleResult
from trtforge.evaluate.calls.results import compare_results, parts_of
from trtforge.evaluate.calls.timing import time_call

LIMITS = limits_for("fp16")
RANDOM = np.random.default_rng(0)
PIXELS = RANDOM.integers(1, 255, (16, 16, 3), np.uint8)
FLOATS = RANDOM.standard_normal((50, 64))
CLASSES = np.arange(64, dtype=np.uint8).reshape(8, 8).repeat(8, 0).repeat(8, 1)
MASK = np.zeros((100, 100), bool)
MASK[:5, :5] = True


@pytest.fixture(scope="module")
def orbit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("orbit")
    user, program = tiny.chosen(tiny.Orbit(), tiny.orbit, tiny.points(), folder)

    def engines(**gains):
        def graph(name):
            session = Session(files.load(folder / "modules" / name / files.MODEL))
            return lambda feed, _: [
                torch.tensor(array) * gains.get(name, 1) for array in session(feed).values()
            ]

        return {name: graph(name) for name in program.graph_owners}

    return user, program, engines


def judged(orbit, metric=None, scores=(), **gains):
    user, program, engines = orbit
    tolerance = Tolerance(default=LIMITS, scores=dict(scores))
    return CallJudge(user, program, 1, tolerance, metric, 0).judge(engines(**gains))[0]


def test_an_error_that_passes_once_fails_over_50_steps_and_names_its_module(orbit):
    gain = 1 + LIMITS.relative_error / 5
    assert judged(orbit, last=gain).problems == []
    error, blame = judged(orbit, step=gain, last=gain).problems
    assert "relative error" in error
    assert 'for the module "step".' in blame


def same_sign(samples):
    return np.mean([(each["answer"] * each["reference"] >= 0).float().mean() for each in samples])


def test_a_metric_takes_the_place_of_the_errors_once_it_has_a_limit(orbit):
    metric, scores = f"{__name__}:same_sign", {"metric": ScoreLimits(max_loss=0.001)}
    assert judged(orbit, metric, last=1.5).problems
    accuracy = judged(orbit, metric, scores, last=1.5)
    assert (accuracy.problems, accuracy.metric, len(accuracy.overruled)) == ([], 1, 1)
    assert "drops by" in judged(orbit, metric, scores, last=-1).problems[0]


def test_a_call_is_timed_beside_eager_pytorch(orbit):
    user, program, engines = orbit
    timing = time_call(user, program, engines(), 1, Benchmark(iterations=2, duration_s=0))
    assert (timing.latency_ms.iterations, timing.eager.precision) == (2, "fp32")


@pytest.mark.parametrize(
    ("statuses", "exact", "left"),
    [
        (("passed", "passed"), {"step", "last"}, ["step", "last"]),
        (("passed", "passed"), {"last"}, ["step"]),
        (("unsupported", "passed"), (), ["last"]),
        (("unsupported", "failed"), (), ["step", "last"]),
    ],
)
def test_a_graph_that_cannot_run_beside_the_others_stays_in_pytorch(orbit, statuses, exact, left):
    program = orbit[1].model_copy(deep=True)
    modules = [
        ModuleResult(module=n, graph=n, calls=1, time_share=share, runs_on="engine", status=status)
        for n, share, status in zip(("step", "last"), (0.8, 0.1), statuses, strict=True)
    ]
    leave_in_pytorch(program, modules, exact)
    assert [*program.graph_owners] == [m.module for m in modules if m.runs_on == "engine"] == left


def spoiled(array, place, value):
    array = array.copy()
    array[place] = value
    return array


@pytest.mark.parametrize(
    ("actual", "expected", "problem"),
    [
        (Image.fromarray(PIXELS + 1), Image.fromarray(PIXELS), None),
        (Image.fromarray(PIXELS[::-1]), Image.fromarray(PIXELS), "relative error"),
        (FLOATS * 1.001, FLOATS, None),
        (spoiled(FLOATS, (49, 0), FLOATS[49, 0] + 0.5), FLOATS, "one element"),
        (spoiled(FLOATS, (0, 0), np.nan), FLOATS, "not finite"),
        (spoiled(FLOATS, 0, -np.inf) * 1.001, spoiled(FLOATS, 0, -np.inf), None),
        (FLOATS + 2000.5, FLOATS + 2000, "relative error"),
        (np.zeros_like(MASK), MASK, "agrees to 0"),
        (np.zeros_like(MASK, np.uint8), MASK.astype(np.uint8), "agrees to 0"),
        (CLASSES + 1, CLASSES, "agrees to"),
        ({"text": "a cat"}, {"text": "a cat"}, None),
        ({"text": "a cat"}, {"text": "a cap"}, r"result.text agrees"),
        ([{"box": (1.0, 2.0)}], [{"box": (1.0, 2.0)}] * 2, "shape of the results"),
        (tiny.Found(torch.ones(2), {}), tiny.Found(torch.zeros(2), {}), "not zero"),
    ],
)
def test_results_are_compared_by_their_kind(actual, expected, problem):
    problems = compare_results([parts_of(actual)], [parts_of(expected)], LIMITS).problems
    assert problem in problems[0] if problem else problems == []
