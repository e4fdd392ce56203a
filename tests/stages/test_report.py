import csv
import shutil

import pytest
from graphs import convnet, graph, mlp, normal
from PIL import Image
from projects import Project

from trtforge.benchmark.statistics import summarize
from trtforge.config.release import Gate
from trtforge.report import page
from trtforge.report.charts import pareto_front
from trtforge.report.collect import recommend
from trtforge.report.exports import write_csv
from trtforge.report.figures import shares
from trtforge.report.gate import failures
from trtforge.report.results import Results, Row
from trtforge.report.text import cost
from trtforge.validate.findings import Accuracy, Change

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


@pytest.mark.parametrize(("top1", "doubted"), [(1.1, True), (50, True), (80.2, False)])
def test_a_reference_that_is_no_better_than_guessing_is_pointed_out(top1, doubted):
    best = row("fp16", 1, 1e-3)
    best.accuracy.top1 = Change(reference=top1, actual=top1, change=0, interval=(-1, 1))
    assert (f"The reference itself scores only {top1:.1f}%" in cost(best)) == doubted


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
    project.run()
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


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
@pytest.mark.parametrize("timed", [False, True])
def test_the_page_draws_and_sorts_offline_with_no_errors(reported, tmp_path, timed):
    from playwright.sync_api import sync_playwright

    file, problems = reported / "report.html", []
    if timed:
        file, results = tmp_path / "timed.html", Results.load(reported)
        page.write_html(results.model_copy(update={"results": ROWS}), file)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_context(offline=True, viewport={"width": 390, "height": 800}).new_page()
        tab.on("console", lambda message: message.type == "error" and problems.append(message.text))
        tab.on(
            "request",
            lambda request: request.url.startswith("http") and problems.append(request.url),
        )
        for event in ("pageerror", "dialog"):
            tab.on(event, lambda what: problems.append(what))
        tab.goto(file.as_uri())
        charts = tab.locator(".chart").all()
        assert len(charts) >= (4 if timed else 2)
        assert all(chart.locator(".trace").count() for chart in charts)
        assert tab.evaluate("document.documentElement.scrollWidth") <= 390
        table = tab.locator("table").first
        for _ in range(2):
            table.get_by_role("button", name="Error").click()
        order = table.locator("tbody td:first-child").all_inner_texts()
        assert order == [
            *(["int8", "fp8", "bf16", "fp16"] if timed else ["bf16"]),
            "fp32",
            "ONNX Runtime",
        ]
        if timed:
            ticks = [float(text) for text in charts[0].locator(".xtick").all_text_contents()]
            assert ticks == sorted(set(ticks))
            assert 0.5 in ticks
        else:
            assert HOSTILE in tab.locator(".samples").first.text_content()
            assert tab.locator(".samples img[src^='data:image/jpeg']").count() > 0
    assert problems == []
