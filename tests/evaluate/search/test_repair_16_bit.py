"""A 16-bit cell that misses its limits repairs itself, or says what it tried."""

import json
import re
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from graphs import graph, ints, normal
from projects import Project

from trtforge.core.records.lowered import Shares
from trtforge.evaluate.search import kept_layers, repaired_cell
from trtforge.evaluate.validate.findings import Accuracy
from trtforge.runtime.manifest import Manifest

OFFSET = "high = Add(first, offset)"
# Each stands between the first layer and the second, where lowering cannot foresee it.
PLANTED = {
    "sound": "low = Relu(first)",
    "sum": f"{OFFSET}  low = Sub(high, offset)",
    "operand": f"{OFFSET}  moved = MatMul(high, same)  low = Sub(moved, offset)",
    "long": "a = Abs(first)  up = Mul(a, offset)  all = ReduceSum(up, one)  low = Div(first, all)",
    "hopeless": "low = Relu(first)",
}
EXTRAS = {"offset": np.full(32, 500, "f"), "same": np.eye(32, dtype="f"), "one": ints(1)}


def network(planted):
    text = f"""(float[batch, steps, 32] x) => (float[batch, steps, 32] y) {{
        first = MatMul(x, w1)  {planted}
        second = MatMul(low, w2)  bent = Tanh(second)  y = MatMul(bent, w3) }}"""
    weights = {f"w{n}": normal(32, 32, seed=n, scale=0.18) for n in (1, 2, 3)}
    return graph(text, **weights, **{k: v for k, v in EXTRAS.items() if f"{k})" in planted})


def rows_of(project):
    return {(row["model"], row["batch"]): row for row in project.results()["results"]}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("repair"), batch_sizes=[1, 4])
    models, searches = {}, []
    for name, planted in PLANTED.items():
        onnx.save(network(planted), project.folder / f"data/{name}.onnx")
        models[name] = {"source": f"data/{name}.onnx", "data": "data/samples.npz"}
    models["long"]["shapes"] = {"steps": {"min": 2, "opt": 2, "max": 400}}
    models["hopeless"]["accuracy"] = {"relative_error": 1e-6}
    project.configure(models=models).give(x=normal(32, 2, 32))
    with pytest.MonkeyPatch.context() as patch:
        search = repaired_cell.find_repair
        patch.setattr(repaired_cell, "find_repair", lambda *a: searches.append(1) or search(*a))
        project.until("report")
    project.searches = len(searches)
    return project


@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize(
    ("name", "layers", "shares"),
    [
        ("sum", ["high_node", "low_node"], {"fp16": 1}),
        ("operand", ["high_node", "moved_node", "low_node"], {"fp16": 0.75, "fp32": 0.25}),
        ("long", ["all_node", "low_node"], {"fp16": 1}),
    ],
)
def test_the_fewest_layers_are_kept_and_the_headline_says_so(built, name, layers, shares, batch):
    row = rows_of(built)[name, batch]
    assert (row["status"], row["fault"], row["repaired"]) == ("passed", None, layers)
    assert row["headline"] == f"fp16 (repaired with {len(layers)} layers in fp32)"
    assert row["multiply_add_share"] == shares
    manifest = Manifest.load((built.folder / row["engine"]).parent)
    assert manifest.sha256["model.engine"] == row["engine_sha256"]
    assert manifest.tf32 == (name != "operand")
    assert any("process of its own" in note for note in row["notes"]) == bool(manifest.environment)


def test_one_search_serves_every_batch_size_and_a_cell_that_passes_has_none(built):
    assert built.searches == len(PLANTED) - 1
    row = rows_of(built)["sound", 4]
    assert (row["headline"], row["engine"]) == ("fp16", "models/engines/sound/fp16/4/model.engine")


def test_a_repair_that_fails_says_what_it_tried(built):
    row = rows_of(built)["hopeless", 4]
    assert (row["status"], row["fault"], row["repaired"]) == ("failed", "precision", [])
    assert "Repair " in row["reason"].splitlines()[-1]
    assert row["reason"].endswith("Use a higher precision.")


def test_a_search_ends_when_its_time_is_up(built, tmp_path):
    project = Project(tmp_path, lower={"repair_seconds": 1e-3})
    project.give(network(PLANTED["sound"]), x=normal(32, 2, 32))
    reason = project.model(accuracy={"relative_error": 4e-4}).run()["fp16", 4]["reason"]
    assert re.search("Repair tried (1 choice|2 choices) of layers", reason)
    assert "lower.repair_seconds: 0.001" in reason


def test_the_surest_choice_is_tried_when_the_time_is_up_and_none_has_passed(tmp_path):
    project = Project(tmp_path, lower={"repair_seconds": 1e-3})
    row = project.give(network(PLANTED["sum"]), x=normal(32, 2, 32)).run()["fp16", 4]
    assert row["status"] == "passed"
    assert {"high_node", "low_node"} <= {*row["repaired"]}


@pytest.mark.parametrize(("seconds", "tried"), [(0, [1, 8]), (25, [1, 2, 8]), (35, [1, 2, 4, 8])])
def test_a_search_that_runs_out_of_time_leaps_to_the_surest_run(monkeypatch, seconds, tried):
    counts, lowered = [], SimpleNamespace(model=None, shares=Shares(multiply_adds={"int8": 0.5}))
    lowering = SimpleNamespace(
        precision="int8", lower=lambda fp32, half: counts.append(len(half)) or lowered
    )
    monkeypatch.setattr(kept_layers.time, "monotonic", lambda: 1 + 10 * len(counts))

    def judge(model):
        return Accuracy(problems=["It is off."] * (counts[-1] < 6))

    limits = {"deadline": seconds, "give_up_at": seconds}
    kept = kept_layers.fewest_to_keep(lowering, judge, [*"abcdefghij"], surest=8, **limits)
    assert (counts, kept.half) == (tried, [*"abcdefgh"])


def test_auto_ships_a_repaired_engine_where_no_recipe_is_accurate(project):
    project.configure(precisions=["auto"], auto={"precisions": ["fp16"]})
    project.configure(package={"allow_emulated": True})
    project.give(network(PLANTED["operand"]), x=normal(32, 2, 32)).until("package")
    bundle = project.folder / "models/package/bundles/net_batch_4"
    assert "(fp16, repaired with 3 layers" in json.dumps(project.results())
    assert (
        Manifest.load(bundle).sha256["model.engine"] == project.rows()["auto", 4]["engine_sha256"]
    )
    assert not Manifest.load(bundle).tf32
