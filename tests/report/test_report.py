import csv

import pytest
from graphs import convnet, graph, mlp, normal
from made_up_results import made_up
from PIL import Image
from projects import Project

from trtforge.core.config.release import Gate
from trtforge.evaluate.benchmark.statistics import Card, Timing, summarize, undisturbed
from trtforge.evaluate.validate.findings import Accuracy, Change, ChangedSample
from trtforge.evaluate.validate.wording import beside, percent
from trtforge.report import page
from trtforge.report.cards import card
from trtforge.report.charts import pareto_front
from trtforge.report.collect import recommend
from trtforge.report.exports import write_csv
from trtforge.report.figures import shares, significant
from trtforge.report.gate import failures, over_budget
from trtforge.report.results import Results, Row
from trtforge.report.text import changed_predictions, next_step

HOSTILE = '<img src=x onerror="alert(1)"> | *x*'


def row(precision, ms, error, status="passed"):
    return Row(
        model="net",
        precision=precision,
        batch=4,
        status=status,
        validated_on="engine" if ms else "emulation",
        latency_ms=summarize([ms * 0.99, ms, ms * 1.1]) if ms else None,
        samples_per_second=ms and 4000 / ms,
        accuracy=Accuracy(relative_error=error),
    )


def card_of(best, *others):
    results, best.recommended = made_up(library=False), True
    results.results, results.models = [best, *others], {"net": results.models["street"]}
    return str(card(results, results.results))


ROWS = [
    row("fp32", 9, 1e-6),
    row("fp16", 2.01, 1e-3),
    row("bf16", 2, 1e-2),
    row("fp8", 3, 0.05),
    row("int8", 0.4, 0.5, "failed"),
]


def test_the_fastest_passing_engine_is_recommended_and_a_tie_goes_to_accuracy():
    assert recommend(ROWS, Gate()).precision == "fp16"
    assert recommend(ROWS, Gate(max_latency_ms=1.5)) is None
    assert [r.precision for r in pareto_front(ROWS)] == ["bf16", "fp16", "fp32"]


def test_a_budget_that_was_not_measured_does_not_hold():
    emulated = [row("fp16", None, 1e-3)]
    assert recommend(emulated, Gate()) is emulated[0]
    assert recommend(emulated, Gate(require_engine=True)) is None
    assert recommend(emulated, Gate(max_latency_ms=100)) is None


def test_the_report_names_the_budget_that_refuses_a_passing_engine(project):
    project.configure(precisions=["fp32", "bf16"], gate={"max_relative_error": 1e-4})
    rows = project.give(mlp(), x=normal(20, 16)).run()
    assert [r["status"] for r in rows.values()] == ["passed", "passed"]
    assert ["gate refuses" in " ".join(r["notes"]) for r in rows.values()] == [False, True]
    for name in ("report.md", "report.html"):
        assert (
            "gate.max_relative_error is 0.0001" in (project.folder / "reports" / name).read_text()
        )


def test_a_timed_row_is_set_against_its_card(project):
    project.give(mlp(), x=normal(20, 16)).run()
    file = project.folder / "models/results/timing/net/fp16/4"
    timing = Timing.load(file)
    timing.reason, timing.latency_ms = None, summarize([1.0])
    sizes = dict.fromkeys(("multiprocessors", "memory_clock_khz", "l2_bytes"), 1)
    timing.card = Card(compute_capability="8.0", clock_khz=10, memory_bus_bits=2**16, **sizes)
    timing.save(file)
    (row,) = project.until("report", "report").rows().values()
    weights = 2 * 16 * 32
    assert row["least_ms"] == pytest.approx(
        {"arithmetic": 4 * weights / 1024 / 10, "memory": (2 * weights - 1) / 2**14}
    )
    for name in ("report.md", "report.html"):
        assert "It runs at 40% of the card" in (project.folder / "reports" / name).read_text()


@pytest.mark.parametrize(("top1", "doubted"), [(1.1, True), (50, True), (80.2, False)])
def test_a_reference_that_is_no_better_than_guessing_is_pointed_out(top1, doubted):
    best = row("fp16", 1, 1e-3)
    best.accuracy.top1 = Change(reference=top1, actual=top1, change=0, interval=(-1, 1))
    assert (f"The reference itself scores only {top1:.1f}%" in card_of(best)) == doubted


def test_an_embedder_shows_its_least_cosine(project, reported):
    rows = project.give(mlp(), x=normal(20, 16)).model(task="embedding").run()
    cosine = rows["fp16", 4]["accuracy"]["outputs"]["y"]["min_cosine"]
    text = (project.folder / "reports/report.md").read_text()
    headings, _, cells, *_ = (line.split(" | ") for line in text.splitlines() if line[:1] == "|")
    assert cells[headings.index("Least cosine")] == f"{cosine:.5f}"
    assert "Least cosine" not in (reported / "report.md").read_text()


def test_statistics():
    times = summarize(list(range(101, 0, -1)))
    assert (times.min, times.median, times.mean, times.p90, times.p99, times.max) == (
        1,
        51,
        51,
        91,
        100,
        101,
    )
    assert times.median_interval == (40, 62)


@pytest.mark.parametrize(("others", "interval"), [([50, 55], (40, 62)), ([70, 35], (35, 70))])
def test_other_loads_widen_the_interval_and_leave_the_median(others, interval):
    times = summarize(list(range(101, 0, -1)), others)
    assert (times.median, times.iterations, times.median_interval) == (51, 101, interval)


def test_a_trials_time_is_that_of_its_undisturbed_launches():
    """Three launches in four are delayed, and one reading is too short."""
    assert undisturbed([0.1, *[2.8, 2.4, 3.1, 6.0] * 50]) == 2.4


def test_a_sliver_of_a_type_is_not_rounded_away():
    assert shares({"fp16": 0.9997, "int8": 0.0003}) == ">99% fp16, <1% int8"


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    """Two classes that only fp32 tells apart, so that predictions change, with hostile names."""
    project = Project(tmp_path_factory.mktemp("report"), precisions=["fp32", "bf16"])
    model = convnet(classes=2)
    twins = graph("() => () {}", w3=normal(32, 1).repeat(2, 1) + normal(32, 2, scale=1e-5))
    model.graph.initializer[2].CopyFrom(twins.graph.initializer[0])
    model.graph.node[0].name = HOSTILE
    for number in range(40):
        pixels = (normal(8, 8, 3, seed=number) * 60 + 128).clip(0, 255).astype("u1")
        Image.fromarray(pixels).save(project.folder / f"data/{HOSTILE}{number}.png")
    project.give(model).model(
        data="data",
        classes=[HOSTILE, "=1+1"],
        task="classification",
        accuracy={"relative_error": 1e-4},
    )
    project.configure(lower={"repair": False}).run()
    return project.folder / "reports"


def test_rows_have_the_fixed_fields_and_say_what_was_not_run(reported):
    results = Results.load(reported)
    assert (reported / "results.json").read_text().startswith('{\n "schema": 1,\n "results": [')
    assert [(r.precision, r.status) for r in results.results] == [
        ("fp32", "passed"),
        ("bf16", "failed"),
    ]
    for each in results.results:
        assert (reported.parent / each.engine).stat().st_size == each.engine_bytes
        assert (
            (each.validated_on == "emulation")
            == (each.latency_ms is None)
            == (not results.machine.gpu)
        )
    assert ("No engine was run" in (reported / "report.md").read_text()) == (
        not results.machine.gpu
    )
    assert bool(failures(results, Gate(require_engine=True))) == (not results.machine.gpu)


def test_names_stay_text_in_markdown_and_csv(reported, tmp_path):
    results = Results.load(reported)
    results.results[0].reason = f"=cmd() {HOSTILE} [a](b) @team"
    page.write_markdown(results, tmp_path / "report.md")
    write_csv(results, tmp_path / "results.csv")
    text = (tmp_path / "report.md").read_text()
    assert r'\<img src=x onerror="alert(1)"\> \| \*x\* \[a\](b)' in text
    assert "@team" not in text
    with (tmp_path / "results.csv").open() as file:
        assert next(csv.DictReader(file))["reason"].startswith("'=cmd()")


def test_the_next_step_is_shown_as_a_command(reported):
    assert " `trtforge diagnose net bf16` " in (reported / "report.md").read_text()
    assert "<code>trtforge diagnose net bf16</code>" in (reported / "report.html").read_text()


def test_the_page_of_an_untimed_run_shows_names_as_text(reported, browser):
    with browser(reported / "report.html", width=390) as tab:
        tab.locator("details:has(.chart) > summary").click()  # A phone starts without the charts.
        tab.locator(".chart .trace").nth(1).wait_for(state="attached")
        assert tab.evaluate("document.documentElement.scrollWidth") <= 390
        assert HOSTILE in tab.locator(".samples").first.text_content()
        assert tab.locator(".samples img[src^='data:image/jpeg']").count() > 0


def test_a_gain_is_never_measured_against_an_engine_that_failed():
    best, wrong = row("fp16", 2, 1e-3), row("tf32", 3, 0.5, "failed")
    assert "fp32 engine takes 9.000 ms, which is 4.50" in card_of(best, wrong, row("fp32", 9, 0))
    assert "engine takes" not in card_of(best, wrong)


def test_changed_predictions_are_shown_for_each_batch_size_that_has_its_own():
    rows = [row("fp16", 1, 1e-3, status) for status in ("passed", "passed", "failed")]
    for each, batch, index in zip(rows, (1, 8, 32), (5, 5, 7), strict=True):
        changed = ChangedSample(index=index, name="", label=None, reference=0, actual=1)
        each.batch = batch
        each.accuracy = Accuracy(samples=10, agreement=0.9, changed=[changed])
    assert [(heading, r.accuracy.changed[0].index) for heading, r in changed_predictions(rows)] == [
        ("fp16 at batch 32 (failed): 1 changed, of 10", 7),
        ("fp16 at batch 1, 8 (passed): 1 changed, of 10", 5),
    ]


def test_every_missed_budget_is_named_and_rounding_does_not_contradict_it():
    large = row("fp16", 2, 1e-3).model_copy(update={"engine_bytes": int(0.4104 * 2**20)})
    assert over_budget(large, Gate(max_engine_mib=0.41, max_latency_ms=1)) == [
        "It takes 2 ms, and gate.max_latency_ms is 1.",
        "It is 0.4104 MiB, and gate.max_engine_mib is 0.41.",
    ]


def test_figures_have_three_significant_digits():
    values = (1.56, 1.789, 0.012345, 38215.4, 99.96)
    assert list(map(significant, values)) == ["1.56", "1.79", "0.0123", "38,215", "100"]
    assert list(map(percent, (0.9996, 1, 0.772))) == ["99.96%", "100.0%", "77.2%"]


def test_the_command_for_a_fault_of_tensorrts_runs_as_it_is_shown(project):
    failed = row("fp16", 1, 1, "failed").model_copy(update={"fault": "tensorrt"})
    done = project.command(*next_step(failed).split("`")[1].split())
    assert "there is no current report here" in done.stdout


def test_a_model_with_only_integer_outputs_has_an_accuracy_column_and_a_chart(project, browser):
    text = """(float[batch, 16] x) => (int64[batch, 1] y) {
        scores = MatMul(x, w)
        y = ArgMax<axis=1>(scores)
    }"""
    project.give(graph(text, w=normal(16, 4)), x=normal(20, 16)).run()
    with browser(project.folder / "reports/report.html") as tab:
        assert "Agreement" in tab.locator("th").all_inner_texts()
        assert tab.locator(".chart").first.locator(".point").count() == 1


def test_a_computed_limit_is_rounded_and_a_typed_one_is_whole():
    assert beside(0.0123456, 0.004838746446881) == ("0.0123", "0.00484")
    assert beside(0.0048391, 0.004838746446881) == ("0.0048391", "0.0048387")
    assert beside(0.9, 0.99999998) == ("0.9", "0.99999998")
    assert beside(0.5, 0.98765, percent=True) == ("50%", "98.765%")
