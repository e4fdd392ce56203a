"""Validation at its default settings catches each planted fault, and nothing in a healthy run.

The faults are put into the outputs of an emulated graph, or into the graph itself.
"""

import re
from itertools import count

import numpy as np
import pytest
from graphs import graph, ints, normal
from onnx import numpy_helper
from projects import Project

from trtforge.compiler.graph import edit, files
from trtforge.compiler.graph.session import Session
from trtforge.compiler.precision.emulate import emulator
from trtforge.core.config.budgets import limits_for
from trtforge.core.config.limits import Tolerance
from trtforge.core.records.graph import PreparedInfo
from trtforge.evaluate.validate.validator import Validator
from trtforge.evaluate.validate.verdict import whose_fault

BATCH, SAMPLES = 8, 83  # 63 are evaluated, so the last batch is partial.
DETECTOR = """(float[batch, 16] x) => (float[batch, 50] logits, float[batch, 50] twin,
        float[batch, 20, 6] boxes, float[batch, 16] offset,
        int64[batch] label, bool[batch, 50] flags) {
    logits = MatMul(x, w1)
    twin = MatMul(x, w2)
    raw = MatMul(x, w3)
    squashed = Sigmoid(raw)
    grid = Reshape(squashed, shape)
    boxes = Mul(grid, reach)
    offset = Add(x, thirty)
    label = ArgMax<axis=1, keepdims=0>(twin)
    flags = Greater(twin, zero)
}"""


@pytest.fixture(scope="module")
def subject(tmp_path_factory):
    model = graph(
        DETECTOR,
        w1=normal(16, 50),
        w2=normal(16, 50, seed=1),
        w3=normal(16, 120, scale=0.3),
        shape=ints(-1, 20, 6),
        reach=np.array([640, 640, 640, 640, 1, 1], "f"),
        thirty=np.float32(30),
        zero=np.float32(0),
    )
    project = Project(
        tmp_path_factory.mktemp("faults"), precisions=["fp32", "fp16", "bf16", "int8"]
    )
    project.model(task="classification").give(model, x=normal(SAMPLES, 16)).until("reference")
    for precision in project.params["precisions"]:
        project.stage("support", "", precision)
        project.stage("lower", "net", precision)
    return project.folder / "models"


def validator_of(subject, precision):
    interface = PreparedInfo.load(subject / "prepared/net").interface
    tolerance = Tolerance(default=limits_for(precision))
    return Validator(
        subject / "dataset/net", subject / "reference/net", interface, BATCH, tolerance
    )


def lowered(subject, precision):
    return files.load(subject / "lowered/net" / precision / files.MODEL)


def changing(name, change):
    """A fault that rewrites one output in place, given the number of the run."""

    def plant(infer):
        runs = count()

        def faulty(feed):
            outputs = infer(feed)
            change(outputs[name], next(runs))
            return outputs

        return faulty

    return plant


def setting(name, where, value, run=None):
    def change(array, number):
        if run in (None, number):
            array[where] = value(array) if callable(value) else value

    return changing(name, change)


def rewriting(rewrite):
    return lambda infer: lambda feed: rewrite(infer(feed))


def stale(infer):
    previous = []

    def faulty(feed):
        previous.append(infer(feed))
        return previous[max(0, len(previous) - 2)]

    return faulty


def drifting(array, run):
    array += np.random.default_rng(run).normal(0, 0.03 * array.std(), array.shape)


ALL = np.s_[...]
FAULTS = {
    "swapped outputs": (
        rewriting(lambda o: o | {"logits": o["twin"], "twin": o["logits"]}),
        "relative error",
    ),
    "shifted rows": (setting("logits", ALL, lambda a: np.roll(a, 1, 0)), "relative error"),
    "stale buffer": (stale, "relative error"),
    "one dead channel": (setting("twin", np.s_[:, 7], 0), '"twin"'),
    "dead scores beside coordinates": (setting("boxes", np.s_[..., 4], 0), "index 4 of axis 2"),
    "one NaN in the last partial batch": (
        setting("twin", (6, 3), np.nan, run=7),
        "first in row 79 ",
    ),
    "one infinity": (setting("boxes", (0, 0, 0), np.inf, run=2), "non-finite"),
    "permuted classes": (setting("logits", ALL, lambda a: a[:, ::-1]), "top class agrees"),
    "two classes swapped": (setting("logits", np.s_[:, :2], lambda a: a[:, [1, 0]]), '"logits"'),
    "one sample zeroed": (setting("twin", 3, 0, run=4), '"twin"'),
    "one wrong value": (
        setting("boxes", (1, 5, 2), lambda a: a[1, 5, 2] + 500, run=3),
        "one value of row 24 ",
    ),
    "wrong layout": (
        setting("boxes", ALL, lambda a: a.transpose(0, 2, 1).reshape(a.shape)),
        '"boxes"',
    ),
    "missing output": (
        rewriting(lambda o: {k: v for k, v in o.items() if k != "boxes"}),
        "is missing",
    ),
    "wrong shape": (rewriting(lambda o: o | {"twin": o["twin"][:, :49]}), r"\[1, 49\]"),
    "only the first row computed": (setting("offset", ALL, lambda a: a[0]), '"offset"'),
    "stuck beside a large offset": (setting("offset", ALL, 30), "judged by their spread"),
    "a little of the next row leaks in": (
        setting("twin", ALL, lambda a: a + 0.03 * np.roll(a, 1, 0)),
        "neighbours",
    ),
    "the last row is slightly off": (
        setting("twin", -1, lambda a: a[-1] * 1.03),
        "rows that hold the same sample",
    ),
    "results drift between runs": (changing("twin", drifting), "between runs"),
    "labels off by one": (setting("label", ALL, lambda a: (a + 1) % 50), '"label" agrees'),
    "inverted flags in one sample": (setting("flags", 2, lambda a: ~a[2], run=1), "row 52 "),
    "saturated values": (setting("twin", ALL, lambda a: a.clip(-4, 4)), '"twin"'),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught_even_at_the_loosest_defaults(subject, fault):
    plant, message = FAULTS[fault]
    accuracy = validator_of(subject, "int8").judge(plant(emulator(lowered(subject, "fp16"))))
    assert re.search(message, "\n".join(accuracy.problems)), accuracy.problems


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_a_healthy_graph_raises_no_alarm(subject, precision):
    accuracy = validator_of(subject, precision).judge(emulator(lowered(subject, precision)))
    assert accuracy.problems == []
    assert accuracy.samples == 83


def test_a_wrong_quantisation_scale_is_caught(subject):
    model = lowered(subject, "int8")
    validator = validator_of(subject, "int8")
    healthy = validator.judge(emulator(model))
    scale = next(
        n.input[1] for n in model.graph.node if n.op_type == "QuantizeLinear" and n.input[0] == "x"
    )
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == scale)
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(numpy_helper.to_array(tensor) / 4), scale))
    assert not any("error" in problem for problem in healthy.problems)
    assert any("relative error" in problem for problem in validator.judge(emulator(model)).problems)


def test_fp16_overflow_that_onnx_runtime_would_hide_is_caught(subject):
    model = lowered(subject, "fp16")
    index, node = next((i, n) for i, n in enumerate(model.graph.node) if n.name == "twin_node")
    result, node.output[0] = node.output[0], "small"
    detour = graph("() => () { big = Mul(small, up)\n y = Div(big, up) }", up=np.float16(3e4))
    detour.graph.node[1].output[0] = result
    edit.set_nodes(
        model.graph,
        [*model.graph.node[: index + 1], *detour.graph.node, *model.graph.node[index + 1 :]],
    )
    model.graph.initializer.extend(detour.graph.initializer)
    assert np.isfinite(Session(model)({"x": normal(8, 16)})["twin"]).all()
    assert "non-finite" in validator_of(subject, "fp16").judge(emulator(model)).problems[0]


@pytest.mark.parametrize("name", ["twin", "label"])
def test_an_unwritten_output_shows_through_the_poison(subject, name):
    infer, validator = emulator(lowered(subject, "fp16")), validator_of(subject, "int8")

    def run(feed, poison):
        outputs = infer(feed)
        outputs[name].reshape(-1)[-1:].view(np.uint8)[:] = poison
        return outputs

    assert any(name in problem for problem in validator.judge_engine(run).problems)


def test_a_race_that_spoils_one_run_in_forty_is_caught(subject):
    infer, validator = emulator(lowered(subject, "fp16")), validator_of(subject, "fp16")
    racing = setting("twin", 2, lambda a: a[2] * 1.02, run=40)(infer)
    assert validator.judge_engine(lambda feed, poison: infer(feed)).problems == []
    assert "between runs" in validator.judge_engine(lambda feed, poison: racing(feed)).problems[0]


def test_the_fault_is_tensorrts_only_where_emulation_does_better(subject):
    validator, infer = validator_of(subject, "fp16"), emulator(lowered(subject, "fp16"))
    healthy, coarse = validator.judge(infer), validator.judge(emulator(lowered(subject, "int8")))
    for fault in (
        "one infinity",
        "dead scores beside coordinates",
        "labels off by one",
        "shifted rows",
    ):
        assert whose_fault(validator.judge(FAULTS[fault][0](infer)), healthy) == "tensorrt", fault
    assert coarse.problems
    assert whose_fault(coarse, coarse) == "precision"
