"""The gate's budgets, JUnit, comparing two runs, and the advice on throughput."""

import csv
import json
from xml.etree import ElementTree

import pytest

from trtforge.core.config.release import Gate
from trtforge.core.records.hardware import Gpu, Machine, Runtime
from trtforge.evaluate.benchmark import history
from trtforge.evaluate.benchmark.statistics import Conditions, Throughput, Timing, summarize
from trtforge.evaluate.benchmark.trace import Trace
from trtforge.evaluate.validate.findings import Accuracy, Change
from trtforge.report import junit
from trtforge.report.collect import most_throughput
from trtforge.report.gate import over_budget
from trtforge.report.other_machines import side_by_side
from trtforge.report.regressions import compare
from trtforge.report.results import ModelSummary, Results, Row


def times(ms):
    return summarize([ms * 0.999, ms, ms * 1.001])


def row(ms=2.0, error=1e-3, top1=80.0, agreement=0.99, metric=0.5, **fields):
    change = Change(
        reference=80, actual=top1, change=top1 - 80, interval=(top1 - 80.3, top1 - 79.7)
    )
    accuracy = Accuracy(
        samples=1000, relative_error=error, top1=change, agreement=agreement, metric=metric
    )
    cell = {"model": "net", "precision": "fp16", "batch": 4, "status": "passed"}
    speed = {"latency_ms": times(ms), "samples_per_second": 1000 * fields.get("batch", 4) / ms}
    return Row(**cell | speed | {"recommended": True, "accuracy": accuracy} | fields)


def results(*rows, gpu="A", samples="s", source="w"):
    card = Gpu(name=gpu, compute_capability="9.0", memory_mib=1, driver="CUDA 13.0")
    summary = ModelSummary(
        data="d",
        task=None,
        labelled=True,
        evaluation_samples=1000,
        calibration_samples=0,
        samples_sha256=samples,
        source_sha256=source,
    )
    machine = Machine(cpu="c", runtime=Runtime(name="tensorrt", version="11"), gpu=card)
    return Results(results=list(rows), models={"net": summary}, machine=machine)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"ms": 2.08, "error": 1.5e-3, "top1": 79.7, "agreement": 0.985, "metric": 0.499}, None),
        ({"ms": 1, "error": 1e-5, "top1": 85, "agreement": 1, "metric": 0.9}, None),
        ({"ms": 2.2}, "GPU time went from 2.000 to 2.200 ms (+10.0%)"),
        ({"error": 3e-3}, "relative error went from 1.0e-03 to 3.0e-03"),
        ({"top1": 79.4}, "top-1 went from 80.00% to 79.40%"),
        ({"agreement": 0.97}, "agreement went from 99.0% to 97.0%"),
        ({"metric": 0.45}, "metric went from 0.5 to 0.45"),
        ({"status": "failed"}, "it passed, and now is failed"),
        ({"recommended": False}, "now is none"),
        ({"precision": "fp32", "ms": 5}, "fp32 ships in place of fp16"),
    ],
)
def test_only_a_change_for_the_worse_beyond_noise_is_a_regression(change, expected):
    found = compare(results(row()), results(row(**change)), 0.05).regressions
    assert [expected in text for text in found] == ([True] if expected else [])


def test_other_hardware_and_other_samples_are_not_compared_and_that_is_said():
    before, worse = results(row()), row(ms=9, top1=70)
    for other, skipped, left in (
        ({"gpu": "B"}, "timings", "top-1"),
        ({"samples": "t"}, "accuracy", "GPU"),
    ):
        found = compare(before, results(worse, **other), 0.05)
        assert [skipped in text for text in found.not_compared] == [True]
        assert [left in text for text in found.regressions] == [True]


@pytest.mark.parametrize(
    ("key", "holds", "fails"),
    [
        ("max_relative_error", 1e-3, 9e-4),
        ("min_agreement", 0.99, 0.991),
        ("min_top1", 79.7, 79.8),
        ("max_top1_drop", 0.3, 0),
    ],
)
def test_accuracy_budgets(key, holds, fails):
    assert over_budget(row(top1=79.7), Gate(**{key: holds})) == []
    assert f"gate.{key} is {fails:g}" in over_budget(row(top1=79.7), Gate(**{key: fails}))[0]
    assert "no such figure" in over_budget(row(accuracy=Accuracy()), Gate(**{key: holds}))[0]


def test_junit_fails_just_where_the_gate_does(tmp_path):
    bad = {"status": "failed", "reason": "</failure>\x01&", "recommended": False}
    report = results(row(), row(precision="int8", **bad), row(batch=8, **bad))
    junit.write(report, Gate(), tmp_path / "junit.xml")
    suite = ElementTree.parse(tmp_path / "junit.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("2", "1")
    assert suite.findtext("testcase[@name='batch 8']/failure") == "fp16: </failure>\ufffd&"


def test_machines_stand_side_by_side_and_other_weights_are_flagged():
    other = results(row(ms=3), row(precision="fp8", status="unsupported"), gpu="B", source="x")
    table = side_by_side(results(row()), [("b.json", other)], "net")
    assert table.headings[2:] == [
        "A, TensorRT 11 (this run)",
        "B, TensorRT 11 (b.json, another export)",
    ]
    assert table.rows == [
        ["fp16", "4", "2.000 ms, passed *", "3.000 ms, passed *"],
        ["fp8", "4", "", "unsupported"],
    ]


@pytest.mark.parametrize(
    ("limit", "best"), [(None, (32, 1)), (3, (1, 3)), (1.1, (1, 1)), (0.5, None)]
)
def test_the_most_throughput_under_a_p99_limit(limit, best):
    more = [
        Throughput(streams=3, samples_per_second=2500, latency_ms=times(1.2)),
        Throughput(streams=4, samples_per_second=2510, latency_ms=times(1.6)),
    ]
    way = most_throughput([row(batch=1, ms=1, streams=more), row(batch=32, ms=8)], limit)
    assert (way and (way.batch, way.streams)) == best


def test_history_is_appended_to_even_after_an_editor_dropped_the_last_newline(tmp_path):
    file, timing = tmp_path / "history.csv", Timing(latency_ms=times(2), samples_per_second=500)
    history.append(file, "net fp16", 1, timing, "A, B")
    file.write_text(file.read_text().rstrip())
    history.append(file, "net int8", 8, timing, "A, B")
    lines = list(csv.DictReader(file.read_text().splitlines()))
    assert [(line["name"], line["mean_ms"], line["device"]) for line in lines] == [
        ("net fp16", "2", "A, B"),
        ("net int8", "2", "A, B"),
    ]


def test_raw_times_and_conditions(tmp_path):
    trace = Trace(gpu_ms=[2.0], gpu_start_ms=[1.0], enqueue_ms=[0.25], enqueue_start_ms=[0.5])
    trace.export(tmp_path / "times.json")
    (entry,) = json.loads((tmp_path / "times.json").read_text())
    assert (entry["endEnqMs"], entry["endComputeMs"], entry["latencyMs"]) == (0.75, 3, 2)
    assert Conditions(clock_mhz=(1970, 1980), other_processes=0).warnings() == []
    troubled = Conditions(clock_mhz=(1400, 1980), throttled_by=["heat"], other_processes=1)
    assert len(troubled.warnings()) == 3
