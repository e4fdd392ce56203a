"""The page, in a real browser, against the results.json that it was made from.

tests/data/h100/results.json is ResNet-18 as `benchmarks/cold_start.py` leaves it on an H100.
"""

import json
from pathlib import Path

import pytest

from trtforge.report import page
from trtforge.report.results import Results

MEASURED = Path(__file__).parents[1] / "data/h100/results.json"
COLUMNS = {
    "GPU ms": lambda row: row["latency_ms"] and row["latency_ms"]["median"],
    "Samples/s": lambda row: row["samples_per_second"],
    "Agreement": lambda row: row["accuracy"] and row["accuracy"]["agreement"],
    "MiB": lambda row: row["engine_bytes"],
}
DRAWN = """charts => charts.map(chart => ({
    traces: chart.data.filter(trace => trace.x[0] !== null),
    ticks: ["x", "y"].map(axis => [...chart.querySelectorAll(`.${axis}tick text`)]
        .sort((a, b) => a.getBoundingClientRect()[axis] - b.getBoundingClientRect()[axis])
        .map(tick => tick.textContent)),
    points: chart.querySelectorAll(".scatterlayer .point").length,
    lines: chart.querySelectorAll(".scatterlayer .js-line").length,
}))"""


def with_gaps(rows):
    """Cells that are untimed, non-finite, exact and refused, and figures that round alike."""
    cells = {(row["precision"], row["batch"]): row for row in rows}
    nothing = dict.fromkeys(["latency_ms", "end_to_end_ms", "samples_per_second", "accuracy"])
    cells["fp32", 8] |= nothing | {"status": "unsupported", "reason": "It did not build."}
    cells["int8", 1] |= {"status": "failed", "reason": "It is non-finite.", "recommended": False}
    cells["int8", 1]["accuracy"] |= {"relative_error": None, "outputs": {"logits": {}}}
    cells["fp32", 1]["accuracy"] |= {"relative_error": 0.0, "agreement": 1.0}
    cells["fp32", 32]["accuracy"]["agreement"] = 0.9996
    cells["fp16", 32] |= {"refused": ["It is too large."], "recommended": False}
    for batch, rate in ((1, 1.79), (8, 2.44), (32, 1.56)):
        cells["fp16", batch]["samples_per_second"] = rate


@pytest.fixture(params=["measured", "with gaps"])
def shown(request, browser, tmp_path):
    document = json.loads(MEASURED.read_bytes())
    assert document["machine"]["gpu"]
    if request.param == "with gaps":
        with_gaps(document["results"])
    (tmp_path / "results.json").write_text(json.dumps(document))
    page.write_html(Results.load(tmp_path), tmp_path / "report.html")
    with browser(tmp_path / "report.html") as tab:
        yield tab, {(row["precision"], row["batch"]): row for row in document["results"]}


def verdict(row):
    return "refused" if row["refused"] else row["status"]


def test_the_table_and_the_charts_hold_the_files_values(shown):
    check_charts_by_batch_size(*shown)
    check_the_error_chart(*shown)
    check_the_table(*shown)


def check_the_table(tab, cells):
    """It sorts by value, and shows each verdict."""
    table = tab.locator("table").first

    def lines():
        texts = [line.split("\t") for line in table.locator("tbody tr").all_inner_texts()]
        return [(cells[p, int(b)], status) for p, b, status, *_ in texts if p != "ONNX Runtime"]

    assert [status for _, status in lines()] == [
        verdict(row) + " *" * row["recommended"] for row in cells.values()
    ]
    for heading, value in COLUMNS.items():
        known = sorted(value(row) for row in cells.values() if value(row) is not None)
        for order in (known, known[::-1]):
            table.get_by_role("button", name=heading).click()
            empty = [None] * (len(cells) - len(known))
            assert [value(row) for row, _ in lines()] == [*order, *empty], heading
    colours = table.locator("td.passed, td.refused, td.failed").evaluate_all(
        "cells => cells.map(cell => [cell.className, getComputedStyle(cell).color])"
    )
    green = next(colour for name, colour in colours if name == "passed")
    assert all((colour == green) == (name == "passed") for name, colour in colours)


def check_charts_by_batch_size(tab, cells):
    _, times, rates, spread = tab.locator(".chart").evaluate_all(DRAWN)
    for chart, value in ((times, COLUMNS["GPU ms"]), (rates, COLUMNS["Samples/s"])):
        assert chart["ticks"][0] == ["1", "8", "32"]
        plotted = {
            (trace["name"], x): y
            for trace in chart["traces"]
            for x, y in zip(trace["x"], trace["y"], strict=True)
        }
        assert plotted == {cell: value(row) for cell, row in cells.items()}
        assert chart["points"] == sum(y is not None for y in plotted.values())
        assert chart["lines"] == len(chart["traces"]) + list(plotted.values()).count(None)
    assert spread["ticks"][0] == ["1", "8", "32"]
    for trace in spread["traces"]:
        for batch, top in zip(trace["x"], trace["upperfence"], strict=True):
            latency = cells[trace["name"], int(batch)]["latency_ms"]
            assert top == pytest.approx(100 * (latency["p99"] / latency["median"] - 1))


def check_the_error_chart(tab, cells):
    """It has every timed cell, and a front that may ship."""
    chart = tab.locator(".chart").evaluate_all(DRAWN)[0]
    timed = {row["latency_ms"]["median"]: row for row in cells.values() if row["latency_ms"]}
    assert chart["points"] == len(timed)
    errors = [row["accuracy"]["relative_error"] for row in timed.values()]
    sized = sorted(filter(None, errors))
    for trace in chart["traces"]:
        for x, y in zip(trace["x"], trace["y"], strict=True):
            row, error = timed[x], timed[x]["accuracy"]["relative_error"]
            assert y > sized[-1] if error is None else y == error if error else y < sized[0]
            if trace["name"] == "Pareto front":
                assert verdict(row) == "passed"
            else:
                assert row["precision"] == trace["name"]
    across, down = chart["ticks"]
    assert (down[0] == "no number", down[-1] == "0") == (None in errors, 0 in errors)
    assert len(across) >= 2
    assert list(map(float, across)) == sorted(map(float, across))


def test_on_a_phone_four_models_are_short_linked_pinned_and_scroll(browser, tmp_path):
    document = json.loads(MEASURED.read_bytes())
    with_gaps(document["results"])
    (summary,) = document["models"].values()
    document["models"] = dict.fromkeys("abcd", summary)
    for key in ("results", "baselines"):
        document[key] = [row | {"model": name} for name in "abcd" for row in document[key]]
    (tmp_path / "results.json").write_text(json.dumps(document))
    page.write_html(Results.load(tmp_path), tmp_path / "report.html")
    with browser(tmp_path / "report.html", 390, has_touch=True, is_mobile=True) as tab:
        width, height = tab.evaluate("[document.body.scrollWidth, document.body.scrollHeight]")
        assert width == 390
        assert height < 5000
        lost = "a => a.filter(link => !document.getElementById(link.hash.slice(1))).length"
        assert tab.locator("a").evaluate_all(lost) == 0

        tab.locator(".card[data-model='c']").get_by_role("link", name="reasons").first.tap()
        assert 0 < tab.locator("[id='reasons:c'] li").first.bounding_box()["y"] < 400

        cells = tab.locator("[id='table:c:8'] td")
        before = [cells.nth(at).bounding_box()["x"] for at in range(3)]
        tab.locator(".scroll").nth(2).evaluate("table => table.scrollBy(200, 0)")
        after = [cells.nth(at).bounding_box()["x"] for at in range(3)]
        assert after == pytest.approx([*before[:2], before[2] - 200], abs=1)

        tab.get_by_role("heading", name="Charts").first.tap()
        (chart := tab.locator(".chart .nsewdrag").first).scroll_into_view_if_needed()
        box, start = chart.bounding_box(), tab.evaluate("scrollY")
        finger = tab.context.new_cdp_session(tab)
        for step, kind in enumerate(["touchStart", *["touchMove"] * 8]):
            point = {"x": box["x"] + 100, "y": box["y"] + 190 - 20 * step}
            finger.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
        tab.wait_for_function(f"scrollY > {start + 100}", timeout=5000)
