"""`trtforge.Engine` on models that are more than one engine."""

import numpy as np
import pytest
from graphs import detector, graph, normal, two_stage

from trtforge import Engine, TrtforgeError
from trtforge.compiler.graph.session import Session

pytestmark = pytest.mark.gpu
CELLS = normal(40, 12, 8)


def bundle(project):
    project.until("package")
    assert project.rows()["fp16", 4]["validated_on"] == "engine"
    return project.folder / "models/package/bundles/net_batch_4"


@pytest.mark.parametrize("model", [detector(), two_stage()], ids=["detector", "two stages"])
def test_a_bundle_runs_every_part_and_the_whole_is_what_is_timed(project, model):
    with Engine.load(bundle(project.give(model, x=CELLS))) as engine:
        for x in (CELLS[:4], CELLS[:4] * 0):
            actual, expected = engine.run(x), Session(model)({"x": x})
            assert actual.keys() == expected.keys()
            for name, array in expected.items():
                np.testing.assert_allclose(actual[name], array, atol=0.02)
        with pytest.raises(TrtforgeError, match="Pass 4 at a time"):
            engine.run(CELLS[:3])
    row = project.rows()["fp16", 4]
    assert all(0 < part["ms"] < row["latency_ms"]["max"] for part in row["parts"])
    assert "Whole ms | Engine ms" in (project.folder / "reports/report.md").read_text()


def test_noise_is_drawn_from_the_seed(project):
    text = """(float[batch, 16] x) => (float[batch, 16] y) {
        h = MatMul(x, w)  noise = RandomNormalLike(h)  y = Add(h, noise) }"""
    folder = bundle(project.give(graph(text, w=normal(16, 16)), x=normal(20, 16)))
    zeros = np.zeros((9, 16), "f")
    first, again, other = (Engine.load(folder, seed=seed).run(zeros)["y"] for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert first.std() == pytest.approx(1, abs=0.2)
    assert Engine.load(folder).input_names == ["x"]
