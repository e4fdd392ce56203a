"""auto, repair and int4 through the stages, with real builds."""

import contextlib
import json

import numpy as np
import pytest
from conftest import no_gpu_reason
from graphs import convnet, graph, ints, mlp, normal
from PIL import Image
from projects import NO_REPAIR

from trtforge import TrtforgeError
from trtforge.compiler.graph import files
from trtforge.compiler.precision.lower import open_lowering
from trtforge.core.config.recipe import Recipe
from trtforge.core.errors import UnsupportedError
from trtforge.core.records.hardware import Gpu, Runtime
from trtforge.core.records.lowered import Support
from trtforge.core.samples import SampleSet
from trtforge.evaluate.search.recipes import GraphFromRecipe
from trtforge.evaluate.search.trials import ParallelTrials, Workshop
from trtforge.evaluate.validate.held_out import hold_out
from trtforge.project import Cell
from trtforge.project.steps.search import open_recipes

ENGINE = "engines/net/auto/4"


def test_auto_reports_its_trials_and_says_if_it_could_not_measure(project):
    project.configure(precisions=["auto"], auto={"seconds": 20}).give(mlp(), x=normal(40, 16))
    row = project.run()["auto", 4]
    assert row["status"] == "passed"
    assert [t["recipe"] for t in row["trials"] if t["fate"] == "chosen"] == [row["recipe"]]
    assert any("could not measure" in note for note in row["notes"]) == bool(no_gpu_reason())
    assert "What the search tried" in (project.folder / "reports/report.html").read_text()


def test_a_pinned_recipe_is_built_with_no_search_and_is_still_validated(project):
    recipe = {"precision": "bf16", "rewrites": ["gelu", "channels"], "optimization_level": 1}
    project.configure(precisions=["auto"], lower=NO_REPAIR).give(
        convnet(), image=normal(20, 3, 8, 8)
    )
    row = project.model(recipes={4: recipe}, accuracy={"relative_error": 1e-4}).run()["auto", 4]
    assert (row["status"], row["trials"], row["multiply_add_share"]) == ("failed", [], {"bf16": 1})
    assert project.read(f"{ENGINE}/manifest.json")["settings"]["optimization_level"] == 1
    assert "These rewrites changed nothing: gelu." in row["notes"]
    assert "Remove the recipe" in (project.folder / "reports/report.md").read_text()


def test_an_engine_gets_the_limits_of_its_precision_whatever_its_cell_is_called(project):
    # Rounding the sum to 16 bits leaves an error of about 0.035.
    text = """(float[batch, 16] x) => (float[batch, 16] y) {
        h = MatMul(x, w) far = Add(h, k) bent = Relu(far) y = Sub(bent, k) }"""
    project.configure(precisions=["fp16", "auto"], lower=NO_REPAIR)
    project.model(recipes={4: {"precision": "fp16"}})
    model = graph(text, k=np.float32(150), w=normal(16, 16, scale=0.25))
    rows = project.give(model, x=normal(40, 16)).run()
    assert 0.01 < rows["auto", 4]["accuracy"]["relative_error"] < 0.05
    assert [row["status"] for row in rows.values()] == ["failed", "failed"]
    project.configure(validate={"tolerances": {"fp16": {"relative_error": 0.06}}})
    assert [row["status"] for row in project.run().values()] == ["passed", "passed"]


def test_auto_is_refused_for_a_sample_that_only_its_calibration_holds(project):
    text = """(float[batch, 16] x, float[batch, 1] offset) => (float[batch, 16] y) {
        h = MatMul(x, w) far = Add(h, offset) bent = Relu(far) y = Sub(bent, offset) }"""
    project.configure(precisions=["auto"], lower=NO_REPAIR).model(
        recipes={4: {"precision": "fp16"}}
    )
    offset = np.full((40, 1), 8, "f")
    project.give(graph(text, w=normal(16, 16, scale=0.25)), x=normal(40, 16), offset=offset)
    assert project.run()["auto", 4]["status"] == "passed"
    held_out = next(iter(SampleSet(project.folder / Cell("net").calibration))).number
    offset[held_out] = 3000
    row = project.give(x=normal(40, 16), offset=offset).run()["auto", 4]
    assert row["reason"].startswith("With the calibration samples: ")


def test_the_zeros_that_a_rewrite_adds_do_not_count_towards_the_cards_limit(project):
    text = "(float[batch, 3, 8, 8] x) => (float[batch, 5, 6, 6] y) { y = Conv(x, w) }"
    project.configure(precisions=["auto"]).model(recipes={4: {"rewrites": ["channels"]}})
    project.give(graph(text, w=normal(5, 3, 3, 3)), x=normal(20, 3, 8, 8)).until("search")
    lowered = project.read("search/net/auto/4/lowered.json")
    assert not any("changed nothing" in note for note in lowered["notes"])
    assert lowered["shares"]["work"] == 5 * 6 * 6 * 3 * 3 * 3


def test_a_rewrite_is_left_out_at_the_positions_that_a_recipe_names(project):
    model = graph(
        """(float[batch, 3, 8, 8] x) => (float[batch, 4, 4, 4] y) {
            first = Conv(x, w1) bent = Tanh(first) y = Conv(bent, w2) }""",
        w1=normal(5, 3, 3, 3, scale=0.2),
        w2=normal(4, 5, 3, 3, scale=0.2),
    )
    recipe = {"rewrites": ["channels"], "skip": ["Channels 6x6"]}
    project.configure(precisions=["auto"]).give(model, x=normal(20, 3, 8, 8))
    row = project.model(recipes={4: recipe}).run()["auto", 4]
    assert (row["status"], row["recipe"]["skip"]) == ("passed", ["channels 6x6"])
    with contextlib.chdir(project.folder):
        cell = Cell("net", "auto", 4)
        folders = cell.prepared, cell.calibration, cell.support
        maker = GraphFromRecipe(open_lowering(cell.settings("search").lower, *folders), {}, None, 4)
        assert maker.positions == ["channels 6x6", "channels 4x4"]
        with pytest.raises(UnsupportedError, match=r"(?s)no place .channels 9x9.*channels 4x4"):
            maker.make(Recipe(rewrites=["channels"], skip=["channels 9x9"]))
        weights = maker.make(Recipe(**recipe))[0].model.graph.initializer
    assert {tuple(t.dims) for t in weights if len(t.dims) == 4} == {(5, 3, 3, 3), (4, 8, 3, 3)}


@pytest.mark.parametrize(
    ("model", "level", "is_spared"),
    [(convnet, "weights", True), (convnet, "full", False), (mlp, "weights", False)],
)
def test_8_bits_get_no_trial_where_they_would_multiply_in_fp16(project, model, level, is_spared):
    data = {"x": normal(20, 16)} if model is mlp else {"image": normal(20, 3, 8, 8)}
    project.give(model(), **data).until("prepare").until("support", "support")
    with contextlib.chdir(project.folder):
        cell = Cell("net", "fp16", 4)
        plain = open_lowering(cell.settings("lower"), cell.prepared, cell.calibration, cell.support)
        maker = GraphFromRecipe(plain, {"int8": {"Conv": level, "MatMul": "full"}}, None, 4)
        assert bool(maker.cannot_gain(Recipe(precision="int8"))) == is_spared
        assert maker.cannot_gain(Recipe()) is None


@pytest.mark.parametrize(
    ("version", "capability", "is_spared"),
    [("1.6.1", "9.0", True), ("1.6.1", "8.9", False), ("1.8.0", "9.0", False)],
)
def test_8_bits_get_no_trial_where_they_were_measured_slower(
    project, version, capability, is_spared
):
    project.configure(precisions=["auto"]).give(mlp(), x=normal(20, 16))
    project.until("prepare").until("support", "support")
    with contextlib.chdir(project.folder):
        settings = (cell := Cell("net", "auto", 4)).settings("search")
        settings.gpu = Gpu(name="A", compute_capability=capability, memory_mib=1, driver="CUDA 13")
        settings.build.target.runtime = Runtime(name="tensorrt-rtx", version=version)
        plain = open_lowering(settings.lower, cell.prepared, cell.calibration, cell.support)
        maker = open_recipes(settings, plain, cell.support, 4)
        spared = [
            p for p in ("fp16", "int8", "fp8", "int4") if maker.cannot_gain(Recipe(precision=p))
        ]
    assert spared == ["int8", "fp8"] * is_spared


@pytest.mark.parametrize(("longest", "applies"), [(16, True), (40, False)])
def test_a_rewrite_that_is_right_only_at_the_usual_length_is_left_out(project, longest, applies):
    """Keys and values are the last 16 tokens, which at the usual length are all."""
    model = graph(
        """(float[batch, n, 8] x) => (float[batch, 2, n, 4] y) {
            raw = MatMul(x, w) all = Add(raw, b) cut = Reshape(all, heads)
            q = Transpose<perm=[0, 2, 1, 3]>(cut) v = Slice(q, start, end, axis)
            k = Transpose<perm=[0, 1, 3, 2]>(v) s = MatMul(q, k) p = Softmax(s)
            y = MatMul(p, v) }""",
        w=normal(8, 8, scale=0.3),
        b=normal(8),
        heads=ints(0, 0, 2, 4),
        start=ints(-16),
        end=ints(99),
        axis=ints(2),
    )
    project.give(model, x=normal(20, 12, 8)).model(shapes={"n": [2, 12, longest]})
    project.until("prepare").until("support", "support")
    with contextlib.chdir(project.folder):
        cell = Cell("net", "fp16", 4)
        plain = open_lowering(cell.settings("lower"), cell.prepared, cell.calibration, cell.support)
        assert ("projections" in GraphFromRecipe(plain, {}, None, 4).applicable) == applies


def test_a_search_that_finds_nothing_accurate_says_so(project):
    project.configure(precisions=["auto"], auto={"precisions": ["fp16"]})
    project.give(mlp(), x=normal(40, 16)).model(accuracy={"relative_error": 1e-9})
    assert project.run()["auto", 4]["status"] == "failed"
    text = (project.folder / "reports/report.md").read_text()
    assert "No recipe was accurate" in text
    assert "No recipe met the budget" in text
    assert "is accurate" not in text


@pytest.mark.parametrize("dtype", ["float16", "uint8"])
def test_a_narrower_input_is_opt_in_and_validated(project, dtype):
    for number in range(12):
        pixels = np.random.default_rng(number).integers(256, size=(8, 8, 3), dtype="u1")
        Image.fromarray(pixels).save(project.folder / f"data/{number}.png")
    how = {"mean": [0.5, 0.4, 0.3], "std": [0.2, 0.3, 0.4], "channels": "bgr"}
    project.give(convnet()).model(data="data", preprocess=how, input_type=dtype, recipes={4: {}})
    with pytest.raises(TrtforgeError, match="applies only to the precision auto"):
        project.run()
    rows = project.configure(precisions=["fp16", "auto"]).run()
    assert rows["auto", 4]["accuracy"]["relative_error"] < 2e-3
    for folder, expected in ((ENGINE, dtype), ("engines/net/fp16/4", "float32")):
        inputs = project.read(f"{folder}/manifest.json")["interface"]["inputs"]
        assert inputs["image"]["dtype"] == expected


def test_layers_are_grouped_by_shape_under_names_that_a_recipe_can_keep(project):
    """Only a timed search asks for groups, so they are asked for here."""
    model = graph(
        """(float[batch, 64] x) => (float[batch, 32] y) {
            first = MatMul(x, w1) bent = Tanh(first) y = MatMul(bent, w2) }""",
        w1=normal(64, 64, scale=0.12),
        w2=normal(64, 32, scale=0.12),
    )
    project.configure(precisions=["auto"]).give(model, x=normal(40, 64)).until("reference")
    project.stage("support", "", "auto")
    with contextlib.chdir(project.folder):
        cell, recipe = Cell("net", "auto", 4), Recipe(precision="int8")
        prepared, calibration, support = cell.prepared, cell.calibration, cell.support
        plain = open_lowering(cell.settings("search").lower, prepared, calibration, support)
        maker = GraphFromRecipe(plain, Support.load(support).others, None, 4)
        most, least = maker.groups(recipe)
        shares = maker.make(Recipe(precision="int8", keep_16bit=least))[0].shares
    assert (most, least) == (["first_node"], ["y_node"])
    assert shares.multiply_adds["int8"] == pytest.approx(2 / 3, abs=1e-3)


def test_repair_keeps_the_one_sensitive_layer(project):
    """One channel that no weight reads stretches the second product's range."""
    second, offset = normal(64, 64, seed=2, scale=0.12), np.zeros(64, "f")
    second[0], offset[0] = 0, 300
    model = graph(
        """(float[batch, 8, 64] x) => (float[batch, 8, 64] y) {
            first = MatMul(x, w1) bent = Tanh(first) spiked = Add(bent, offset)
            second = MatMul(spiked, w2) again = Tanh(second) y = MatMul(again, w3) }""",
        w1=normal(64, 64, seed=1, scale=0.12),
        w2=second,
        w3=normal(64, 64, seed=3, scale=0.12),
        offset=offset,
    )
    project.configure(precisions=["int8"]).give(model, x=normal(64, 8, 64))
    assert project.run()["int8", 4]["status"] == "failed"
    row = project.model(accuracy={"relative_error": 0.05}).run()["int8", 4]
    assert row["status"] == "passed"
    assert row["multiply_add_share"]["int8"] == pytest.approx(2 / 3, abs=1e-3)
    assert any('at 16 bits "second_node".' in note for note in row["notes"])


@pytest.mark.parametrize("product", ["MatMul(x, w)", "Gemm<transB=1>(x, w)"])
def test_int4_holds_the_weights_and_does_not_claim_the_arithmetic(project, product):
    weight = normal(*((48, 192) if "Gemm" in product else (192, 48)))
    model = graph(f"(float[batch, 192] x) => (float[batch, 48] y) {{ y = {product} }}", w=weight)
    project.configure(precisions=["int4"], lower={"repair": False}).give(model, x=normal(24, 192))
    row = project.model(accuracy={"relative_error": 0.15}).run()["int4", 4]
    assert (row["status"], row["multiply_add_share"]) == ("passed", {"fp16": 1})
    assert row["weight_share"]["int4"] > 0.95
    assert row["accuracy"]["relative_error"] > 0.05


def test_int4_with_no_product_that_fits_is_unsupported(project):
    row = project.configure(precisions=["int4"]).give(mlp(), x=normal(20, 16)).run()["int4", 4]
    assert (row["status"], row["engine"]) == ("unsupported", None)


def workshop(project):
    """One that judges by emulation. Call it in the project's folder."""
    cell = Cell("net", "auto", 4)
    settings = cell.settings("search")
    plain = open_lowering(settings.lower, cell.prepared, cell.calibration, cell.support)
    graphs = GraphFromRecipe(plain, Support.load(cell.support).others, None, 4)
    graph_file, scratch = cell.prepared / files.MODEL, project.folder / "scratch"
    held_out = hold_out(graph_file, plain.interface, cell.calibration, settings.goal, 4, scratch)
    return Workshop(graphs, held_out, (4, 4), settings.build, False, scratch)


def coarse_in_fp16(width=16):
    """Four matmuls, with a sum after the first that fp16 rounds by about 0.035."""
    text = f"""(float[batch, {width}] x) => (float[batch, {width}] y) {{
        h = MatMul(x, w)  far = Add(h, k)  bent = Relu(far)  near = Sub(bent, k)
        a = MatMul(near, w)  b = Tanh(a)  c = MatMul(b, w)  d = Tanh(c)  y = MatMul(d, w) }}"""
    return graph(text, k=np.float32(150), w=normal(width, width, scale=width**-0.5))


def test_a_search_repairs_a_16_bit_recipe_and_that_recipe_can_be_pinned(project):
    project.configure(precisions=["auto"]).give(coarse_in_fp16(), x=normal(40, 16)).until("support")
    with contextlib.chdir(project.folder):
        shop = workshop(project)
        recipe = shop.repaired(Recipe(), 60)
        stale = recipe.model_copy(update={"keep_fp32": ["rewritten away"]})
        fates = [shop.try_recipe(each).fate for each in (Recipe(), recipe, stale)]
    assert recipe.keep_fp32 == ["far_node", "bent_node", "near_node"]
    assert fates == ["inaccurate", "slower", "unsupported"]
    row = project.model(recipes={4: json.loads(str(recipe))}).run()["auto", 4]
    assert (row["status"], row["repaired"]) == ("passed", [])
    assert row["headline"] == "auto (fp16, repaired with 3 layers in fp32)"


@pytest.mark.gpu
def test_auto_ships_a_repaired_fp16_engine_where_only_the_slower_tf32_is_accurate(project):
    project.configure(precisions=["auto"], batch_sizes=[64], auto={"seconds": 1})
    row = project.give(coarse_in_fp16(2048), x=normal(128, 2048)).run()["auto", 64]
    assert (row["status"], row["recipe"]["precision"]) == ("passed", "fp16")
    assert "far_node" in row["recipe"]["keep_fp32"]


def test_trials_run_side_by_side_and_one_that_overruns_is_cut_off(project):
    project.configure(precisions=["auto"]).give(mlp(), x=normal(40, 16)).until("support")
    with contextlib.chdir(project.folder):
        shop = workshop(project)
        trials, held_out = ParallelTrials(shop, 3), shop.held_out
        limits = {"fp16": None, "int8": None, "fp8": 0.01}
        started = [trials.start(Recipe(precision=name), limit) for name, limit in limits.items()]
        fates = [each.result().fate for each in started]
    assert (fates[0], fates[1] in ("slower", "inaccurate"), fates[2]) == (
        "slower",
        True,
        "out of time",
    )
    calibrating, judging = (
        {s.name for s in each} for each in (held_out.for_scales, held_out.unseen.samples)
    )
    assert (len(calibrating), len(judging), calibrating & judging) == (5, 5, set())
