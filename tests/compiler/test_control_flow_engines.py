"""Graphs with bodies, plugin nodes or a kernel for each sample become engines that pass at fp16."""

import numpy as np
import pytest
import test_bodies as bodies
import test_per_sample as per_sample
from graphs import graph, normal, samples_for
from test_plugin_nodes import plugin_detector

from trtforge import Engine
from trtforge.compiler.graph.session import Session
from trtforge.core.tensors import relative_error

DEFORMABLE = """(float[b, 4, 7, 6] x) => (float[b, 6, 7, 6] y) {
    offsets = Conv(x, shifts)  logits = Conv(x, gates)  mask = Sigmoid(logits)
    y = DeformConv<pads=[1, 1, 1, 1], group=2, offset_group=2>(x, w, offsets, "", mask) }"""
MODELS = {
    **{name: graph(text, **bodies.WEIGHTS) for name, (text, _) in bodies.BODIES.items()},
    **{name: graph(text, **bodies.WEIGHTS) for name, (text, _) in bodies.SCRIPTED.items()},
    **{name: graph(text, **per_sample.WEIGHTS) for name, text in per_sample.ONE_BY_ONE.items()},
    "a branch on a score": graph(per_sample.AT_ONCE["a branch on a score"], **per_sample.WEIGHTS),
    "a Keras loop": graph(bodies.KERAS, **bodies.WEIGHTS),
    "EfficientNMS": plugin_detector(),
    "DeformConv": graph(
        DEFORMABLE,
        shifts=normal(36, 4, 1, 1, scale=0.3),
        gates=normal(18, 4, 1, 1),
        w=normal(6, 2, 3, 3),
    ),
}
ON_ANY_MACHINE = {"branch in a loop", "a Keras loop", "a kernel by style", "EfficientNMS"}


def run(project, case, **params):
    model = MODELS[case]
    samples = samples_for(model, 24, n=5)
    data = {
        name: np.concatenate([sample[name] for sample in samples]) if first.ndim else np.array(True)
        for name, first in samples[0].items()
    }
    if bodies.SCRIPTED.get(case, ("", False))[1]:
        project.model(shapes={"n": [2, 5, 9]})
    rows = project.configure(**{"batch_sizes": [1, 4], **params}).give(model, **data).run()
    assert [row["status"] for row in rows.values()] == ["passed"] * len(rows), rows
    assert all(set(row["multiply_add_share"]) <= {"fp16"} for row in rows.values())


@pytest.mark.parametrize(
    "case", [pytest.param(n, marks=() if n in ON_ANY_MACHINE else pytest.mark.gpu) for n in MODELS]
)
def test_it_passes_with_every_multiply_add_in_fp16(project, case):
    run(project, case)


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["a kernel by style", "a loop that the sample ends"])
def test_one_engine_loops_over_a_batch_of_any_size(project, case):
    run(project, case, build={"profile": "dynamic"})


@pytest.mark.gpu
def test_an_engine_still_takes_the_branch_that_the_data_did_not(project):
    run(project, "branch", batch_sizes=[4])
    with Engine.load(project.folder / "models/engines/net/fp16/4") as engine:
        for feed in ({"x": normal(4, 16), "flag": np.array(flag)} for flag in (False, True, False)):
            assert (
                relative_error(engine.run(feed)["y"], Session(MODELS["branch"])(feed)["y"]) < 3e-3
            )
