"""What the report leads with, from results with invented figures."""

import csv
import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
from made_up_results import FAULT, LIBRARY, made_up

from trtforge.core.config.limits import ScoreLimits
from trtforge.core.config.release import Gate
from trtforge.core.records.library import Parity
from trtforge.evaluate.validate import rule
from trtforge.evaluate.validate.findings import Accuracy, ChangedAnswer, Score
from trtforge.project.layout import PACKAGE
from trtforge.project.steps import report
from trtforge.report import text
from trtforge.report.cards import cards
from trtforge.report.charts import charts
from trtforge.report.collect import most_throughput
from trtforge.report.gate import failures
from trtforge.report.results import Results

CHECK_PAGE = Path(__file__).parents[2] / "benchmarks/check_page.py"
PIXEL = "R0lGODlhAQABAAAAACwAAAAAAQABAAACAkQBADs="


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes some results as the report stage does."""

    def written(results):
        monkeypatch.setattr(report, "collect", lambda *_: results)
        report.run(SimpleNamespace(budgets=Gate()), None, beside=[], out=tmp_path)
        return {file.name: file.read_text() for file in tmp_path.iterdir()}

    return written


def test_a_card_gives_the_rate_then_the_time_then_the_accuracy():
    results = made_up(labelled=True)
    results.results[4].accuracy.overruled = ["Its error is past its limit."]
    _, card, slower = cards(results, "street")
    assert [str(fact).replace("\u00d7", "x") for fact in card.facts] == [
        f"3.11x the speed of {LIBRARY}. 1,210 items a second against its 389, from raw items to "
        "answers.",
        "1.386 ms of GPU time a batch. Eager PyTorch takes 6.900 ms in fp16, which is 4.98x as "
        "long.",
        "-0.0025 in map. It goes from 0.4120 to 0.4095. The change's 95% interval is -0.0050 to "
        "-0.0013.",
    ]
    assert card.cautions == [
        "int8 is faster, at 0.877 ms, but failed.",
        "A limit was overruled, since the scores hold. Its error is past its limit.",
    ]
    assert card.bundle == f"{PACKAGE}/bundles/street_batch_8"
    assert "The bundle is slower" in str(slower.facts[0])


def test_a_change_that_rounds_to_zero_is_shown_as_no_loss(write):
    results = made_up(labelled=True)
    tiny = Score(value=0.5 - 1e-6, reference=0.5, loss=1e-6, interval=(0, 2e-6))
    results.results[4].accuracy.scores["map"] = tiny
    page = write(results)["report.md"]
    assert "0.5000 (+0.0000)" in page and "-0.0000" not in page


def test_with_no_library_or_no_gpu_a_card_claims_no_gain_over_one():
    alone, untimed = (cards(each, "street")[0] for each in (made_up(library=False), made_up(False)))
    assert str(alone.facts[0]).startswith("263 items a second.")
    assert "PyTorch" not in f"{alone} {untimed}"
    assert [fact.figure for fact in untimed.facts] == ["99.8%", "Not timed"]
    assert "in emulation" in untimed.facts[0].label


@pytest.mark.parametrize(
    ("options", "allowed", "title", "bundles"),
    [
        ({}, False, "The gate passed: 3 bundles to ship", 3),
        ({"gpu": False}, True, "The gate passed: 3 bundles to ship", 3),
        ({"gpu": False}, False, "The gate passed in emulation: nothing is packaged", 0),
        ({"fault": True}, False, "The gate is closed: nothing is packaged", 0),
        ({"budgets": Gate(max_latency_ms=2)}, True, "The gate is closed: nothing is packaged", 0),
    ],
)
def test_the_title_is_the_gates_verdict(options, allowed, title, bundles):
    results = made_up(**options)
    results.allow_emulated = allowed
    assert text.verdict(results) == title
    assert bool(failures(results, options.get("budgets", Gate()))) == (results.gate == "closed")
    assert sum(bool(card.bundle) for card in cards(results, "street")) == bundles


def test_the_best_batch_size_is_the_callers_and_not_the_engines():
    chosen = [row for row in made_up().results if row.recommended]
    assert (most_throughput(chosen, None).batch, most_throughput(chosen, 1).batch) == (8, 1)
    for row in chosen:
        row.item_rate = None
    assert most_throughput(chosen, None).batch == 32


def test_the_library_is_said_to_match_or_why_it_was_not_asked():
    results = made_up()
    assert f"match those of {LIBRARY} on 32 raw items" in text.parity(results, "street")
    results.models["street"].parity = Parity(library=LIBRARY, unchecked="The data is arrays.")
    assert text.parity(results, "street").endswith(f"with those of {LIBRARY}. The data is arrays.")
    assert "not compared" in text.parity(made_up(library=False), "street")


def test_only_the_page_and_the_terminal_show_the_item_that_differs(write, capsys):
    files, printed = write(made_up(fault=True)), capsys.readouterr().out
    assert [name for name, content in files.items() if "a private" in content] == ["report.html"]
    assert "&lt;b&gt;a private" in files["report.html"]
    assert "a private \\x1b[2J" in printed
    assert all(FAULT in each for each in (printed, files["report.md"], files["results.json"]))


def test_with_no_labels_no_score_falls_from_one(write, capsys):
    files = write(made_up())
    for said in (files["report.md"], files["junit.xml"], capsys.readouterr().out):
        assert "99.8%" in said and "agreement with the original, by map" in said
        assert not any(words in said for words in ("1.0000", "goes from", "(-0.00"))
    line = list(csv.DictReader(files["results.csv"].splitlines()))[4]
    assert (line["reference_map"], float(line["speedup"])) == ("", 1210 / 389)


def test_with_no_labels_a_limit_is_one_on_agreement():
    scores = {
        "map": Score(value=0.9, reference=1, loss=0.1),
        "wer": Score(value=0.1, reference=0, loss=0.1, lower_is_better=True),
        "perplexity": Score(value=9, reference=8, loss=1, lower_is_better=True),
    }
    (accuracy := Accuracy(scores=scores)).mark_unlabelled()
    assert rule.asked_problems(dict.fromkeys(scores, ScoreLimits(max_loss=0.02)), accuracy) == [
        "The answers agree with the reference's to 90% by map, and need 98%.",
        "The answers differ from the reference's by 0.1 in wer, and may by 0.02.",
        "perplexity rises by 1, from 8, and may rise by 0.02.",
    ]


def test_a_precision_is_drawn_as_refused_only_where_it_is():
    for gpu in (False, True):
        results = made_up(gpu)
        results.results[1].refused, results.results[1].recommended = ["It is too large."], False
        traces = charts(results, "street")[0][1]["data"]
        entry, points = (trace for trace in traces if trace["name"] == "fp16")
        assert list(points["marker"]["symbol"]) == ["circle-open", "circle", "circle"]
        assert (entry["marker"]["symbol"], points["showlegend"]) == ("square", False)


def test_stored_results_with_no_library_or_date_are_still_shown(write):
    stored = Path(__file__).parents[1] / "data/schema3/reports"
    assert "not compared" in write(Results.load(stored))["report.md"]


def test_the_page_agrees_with_its_results_and_a_wrong_figure_is_found(write, tmp_path, browser):
    check = runpy.run_path(str(CHECK_PAGE))["Check"]
    runs = [made_up(gpu=False, labelled=True, fault=True), made_up()]
    changed = ChangedAnswer(
        index=0, name="a.jpg", pictures=[PIXEL] * 2, difference=PIXEL, counts={"lost": 2}, total=2
    )
    accuracy = runs[-1].results[2].accuracy
    accuracy.changed_answers, accuracy.changed_count = [changed] * 6, 33
    stored = json.loads(write(runs[0])["results.json"])
    with browser(tmp_path / "report.html") as tab:
        assert check(tab, stored).run() == []
        stored = json.loads(write(runs[1])["results.json"])
        tab.reload()
        assert check(tab, stored).run() == []
        stored["models"]["street"]["library"]["speeds"][1]["items_per_second"] = 392
        found = [problem.split(":")[0] for problem in check(tab, stored).run()]
        assert "street's card at batch 8, rate" in found
        assert "street fp16 at batch 8, vs library" in found

        assert tab.get_by_text("the worst 6 of 33 that changed, of 100").is_visible()
        (small := tab.locator(".zoom").first).click()
        assert tab.locator("dialog img").first.bounding_box()["width"] > 800
        assert small.bounding_box()["width"] < 500
        assert "2 lost" in tab.locator("dialog").inner_text()
        tab.keyboard.press("Escape")

        for width, batch in ((1280, 32), (420, 8)):
            tab.set_viewport_size({"width": width, "height": 400})
            tab.locator(f".card[data-batch='{batch}']").get_by_role("link", name="table").click()
            assert tab.locator("tr:target").inner_text().startswith(f"fp16\t{batch}\tpassed *")
            top = "document.querySelector('thead').getBoundingClientRect().top"
            tab.wait_for_function(f"Math.abs({top}) < 1", timeout=5000)
