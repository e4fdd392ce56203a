"""The search's decisions, against a table of times and errors in place of engines."""

import itertools
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import pytest

from trtforge.core.config.recipe import Recipe
from trtforge.core.records.search import Trial
from trtforge.evaluate.search.auto import search

GROUPS = [["a1", "a2"], ["b"], ["c"]]
ALL = ["fp16", "bf16", "fp8", "int8"]


@dataclass
class Table:
    """`gains` are in ms: of a precision, a rewrite, or a layer in 8 bits."""

    gains: dict
    inaccurate: tuple = ()
    lucky: tuple = ()
    timed: bool = True
    width: int = 1
    has_levels: bool = True
    placed: tuple = ()
    now: float = 0
    tried: list = field(default_factory=list)

    def parts(self, recipe):
        layers = itertools.chain(*GROUPS) if recipe.precision == "fp8" else ()
        on = {p for p in self.placed if p.split()[0] in recipe.rewrites} - {*recipe.skip}
        return {recipe.precision, *recipe.rewrites, *on, *set(layers) - set(recipe.keep_16bit)}

    def ms(self, recipe):
        return 10 - sum(self.gains.get(part, 0) for part in self.parts(recipe))

    def start(self, recipe, seconds):
        future = Future()
        future.set_result(self.trial(recipe).model_copy(update={"seconds": 10}))
        return future

    def trial(self, recipe):
        self.now += 10
        self.tried.append(str(recipe))
        if recipe.precision == "int8":
            return Trial(recipe=recipe, fate="unsupported")
        parts = self.parts(recipe)
        ms = self.ms(recipe) - 0.4 * len(parts & set(self.lucky))
        fate = "inaccurate" if parts & set(self.inaccurate) and not recipe.keep_fp32 else "slower"
        return Trial(recipe=recipe, fate=fate, latency_ms=ms if self.timed else None)

    def race(self, recipes):
        noise = np.random.default_rng(0).normal(1, 0.004, (len(recipes), 9))
        return [list(self.ms(recipe) * row) for recipe, row in zip(recipes, noise, strict=True)]

    def rewrites(self):
        return ["attention", "stem"]

    def positions(self):
        return list(self.placed)

    def groups(self, recipe):
        return GROUPS

    def layers_to_keep(self, recipe):
        return [layer for layer in itertools.chain(*GROUPS) if layer in self.inaccurate]

    def repaired(self, recipe, seconds):
        return recipe.model_copy(update={"keep_fp32": ["a1"]})

    def search(self, seconds=1000, repairs=False):
        return search(self, ALL, seconds, lambda: self.now, repairs)


def test_each_gain_is_kept_and_each_loss_left_out():
    table = Table({"bf16": 0.5, "attention": 2, "stem": -1, "fp8": -3})
    found = table.search()
    assert found.recipe == Recipe(precision="bf16", rewrites=["attention"])
    assert [str(each.recipe) for each in found.trials] == table.tried
    assert len(set(table.tried)) == len(table.tried)
    assert [each.recipe for each in found.trials if each.fate == "chosen"] == [found.recipe]


@pytest.mark.parametrize("has_levels", [True, False])
def test_a_level_is_tried_only_where_it_gives_another_engine(has_levels):
    trials = Table({}, has_levels=has_levels).search().trials
    assert any(each.recipe.optimization_level for each in trials) == has_levels


@pytest.mark.parametrize(
    "loss", [-0.5, -3]
)  # In all positions it is first a gain, and then a loss.
def test_a_rewrite_goes_only_where_it_is_faster(loss):
    positions = {"stem 56x56": 1, "stem 28x28": loss, "stem 14x14": 0.5, "stem 7x7": -0.3}
    table = Table({"attention": 2, "fp8": -3, **positions}, placed=tuple(positions))
    recipe = table.search().recipe
    assert (recipe.rewrites, recipe.skip) == (["attention", "stem"], ["stem 28x28", "stem 7x7"])
    assert len(set(table.tried)) == len(table.tried)


def test_8_bits_go_only_where_they_are_faster():
    for loss in (-0.5, -5):  # All of it in 8 bits is first a gain, and then a loss.
        recipe = Table({"a1": 1, "a2": 1, "b": loss, "c": 0.5}).search().recipe
        assert (recipe.precision, recipe.keep_16bit) == ("fp8", ["b"])


def test_a_fast_but_inaccurate_recipe_is_repaired_and_never_chosen_as_it_is():
    table = Table({"a1": 1, "a2": 1, "b": 1, "c": 1, "bf16": 9}, inaccurate=("a2", "bf16"))
    recipe = table.search().recipe
    assert (recipe.precision, recipe.keep_16bit) == ("fp8", ["a2"])


@pytest.mark.parametrize("width", [1, 16])
@pytest.mark.parametrize("seconds", [1000, 0])
def test_fp16_is_repaired_where_only_tf32_is_accurate_as_it_is(seconds, width):
    def table():
        gains = {"tf32": -10, "attention": 2, "stem": 1, "fp8": -20}
        return Table(gains, inaccurate=("fp16", "bf16"), width=width)

    rewrites = ["attention", "stem"]
    assert table().search(seconds, True).recipe == Recipe(rewrites=rewrites, keep_fp32=["a1"])
    assert table().search(seconds).recipe == Recipe(precision="tf32", rewrites=rewrites)
    hopeless = table()
    hopeless.repaired = lambda recipe, seconds: None
    assert hopeless.search(seconds, True).recipe == Recipe(precision="tf32", rewrites=rewrites)


def test_a_gain_that_does_not_survive_alternation_is_no_gain():
    found = Table({"stem": 0.03}, lucky=("stem",)).search()
    assert found.recipe == Recipe()
    assert "within noise" in [each.fate for each in found.trials]


def test_a_gain_that_one_load_in_three_does_not_show_is_no_gain():
    table = Table({"stem": 0.4, "fp8": -3})
    loads = np.repeat([1, 1, 1.05], 3)
    table.race = lambda recipes: [
        list(table.ms(r) * loads ** ("stem" in r.rewrites)) for r in recipes
    ]
    assert table.search().recipe == Recipe()


def test_a_large_gain_survives_a_race_that_other_work_disturbs():
    table = Table({"stem": 1.2, "attention": -1, "fp8": -3})
    table.race = lambda recipes: [[max(10, table.ms(recipe))] * 9 for recipe in recipes]
    assert table.search().recipe.rewrites == ["stem"]


def test_finalists_that_cannot_race_are_judged_by_their_trials():
    table = Table({"attention": 2, "bf16": 0.01, "stem": -1, "fp8": -3})
    table.race = lambda recipes: None
    (chosen,) = (each for each in table.search().trials if each.fate == "chosen")
    assert chosen.recipe == Recipe(rewrites=["attention"])
    assert "could not be timed in turns" in chosen.reason


def test_the_time_budget_holds_and_what_it_cut_is_listed():
    table = Table({"attention": 2})
    found = table.search(seconds=40)
    assert table.now <= 40
    assert "attention" in found.recipe.rewrites
    assert "out of time" in [each.fate for each in found.trials]
    assert (found.cut_short, Table({"attention": 2}).search().cut_short) == (True, False)


@pytest.mark.parametrize("seconds", [15, 10, -5])
def test_all_the_rewrites_together_are_tried_however_little_time_is_left(seconds):
    table = Table({"attention": 2})
    assert "attention" in table.search(seconds).recipe.rewrites
    assert len(table.tried) == 2


def test_with_no_timings_the_first_accurate_recipe_is_taken():
    table = Table({}, inaccurate=("fp16",), timed=False)
    assert table.search().recipe == Recipe(precision="bf16")
    assert len(table.tried) == 2


def test_if_nothing_is_accurate_nothing_is_called_chosen():
    found = Table({}, inaccurate=("fp16", "bf16", "tf32", "fp8")).search()
    assert {each.fate for each in found.trials} == {"inaccurate", "unsupported"}


@pytest.mark.parametrize("seed", range(40))
def test_with_any_number_of_cores_independent_gains_are_all_found(seed):
    random = np.random.default_rng(seed)
    parts = ["bf16", "attention", "stem", "a1", "b", "c"]
    gains = dict(zip(parts, random.choice([-0.9, -0.5, 0.5, 0.9], 6), strict=True))
    table = Table(gains, width=int(random.choice([1, 3, 16])))
    rewrites, layers = (sum(max(0, gains[p]) for p in some) for some in (parts[1:3], parts[3:]))
    best = 10 - rewrites - max(layers, gains["bf16"])
    assert table.ms(table.search().recipe) == pytest.approx(best, rel=0.02)  # Closer is a tie.
    assert len(set(table.tried)) == len(table.tried)


def test_trials_run_side_by_side_and_no_more_than_the_width():
    table, lock, counts = Table({"attention": 2}, width=4), threading.Lock(), [0]
    full = threading.Event()

    def slowly(recipe):
        with lock:
            counts.append(counts[-1] + 1)
            if counts[-1] == 4:
                full.set()
        assert full.wait(30)
        with lock:
            counts.append(counts[-1] - 1)
        return table.trial(recipe)

    with ThreadPoolExecutor(32) as pool:
        table.start = lambda recipe, seconds: pool.submit(slowly, recipe)
        assert "attention" in table.search().recipe.rewrites
    assert max(counts) == 4
