"""The tables that the terminal, the Markdown and the page share."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

from trtforge.core.records.library import LibrarySpeed
from trtforge.evaluate.benchmark.statistics import Latency
from trtforge.evaluate.validate.findings import Accuracy, Score
from trtforge.evaluate.validate.wording import percent
from trtforge.report.figures import error, ms, ratio, shares, significant
from trtforge.report.results import Baseline, Results, Row
from trtforge.report.text import task_scores
from trtforge.tasks import task_class

# A task's scores stand after the first of these groups, and a driver's columns after the second.
HEADINGS = (
    ("Precision", "Batch", "Status", "Checked on"),
    (
        "Error", "Least cosine", "Agreement", "Top-1", "Metric", "Wrong under load", "Items/s",
        "vs library", "GPU ms", "Whole ms", "Engine ms",
    ),
    ("End-to-end ms", "Samples/s", "MiB", "Multiply-adds", "Weights"),
)  # fmt: skip


class Figure(str):
    """A cell's text, with the unrounded value that it sorts by."""

    value: float

    def __new__(cls, text: str, value: float) -> Self:
        figure = super().__new__(cls, text)
        figure.value = value
        return figure


MINOR_SHARE, MOST_MINOR = 0.01, 5  # More modules than so many, each with less time, share a line.


@dataclass
class Table:
    """Headings and rows of text."""

    headings: list[str]
    rows: list[list[str]]
    linked: dict[int, int] = field(default_factory=dict)
    """By its position, each row that a card links to, with that card's batch size."""


def figure(value: float | None, show: Callable[[float], str] = significant) -> str:
    """A cell for a number, which is empty for none."""
    return "" if value is None else Figure(show(value), value)


def results_table(results: Results, model: str) -> Table:
    """One model's rows, without the columns that are empty in all of them."""
    lines, linked = list[dict[str, str]](), {}
    embeds = task_class(results.models[model].task).is_vector
    baselines = {run.batch: run for run in results.baselines if run.model == model}
    for (name, batch), rows in results.groups().items():
        if name == model:
            best = next((at for at, row in enumerate(rows) if row.recommended), 0)
            linked[len(lines) + best] = batch
            lines += [_cells(row, embeds, results.speedup(row)) for row in rows]
            if speed := results.library_speed(rows[0]):
                lines.append(_library_cells(speed, any(row.is_timed_whole for row in rows)))
            if batch in baselines and baselines[batch].end_to_end_ms:
                lines.append(_baseline_cells(baselines[batch]))
    own = [row for row in results.results if row.model == model]
    scores = (row.scores[name].heading(name) for row in own for name in task_scores(row))
    timed = (heading for row in own for _, heading, _ in row.driver_columns)
    headings = dict.fromkeys([*HEADINGS[0], *scores, *HEADINGS[1], *timed, *HEADINGS[2]])
    used = [heading for heading in headings if any(line.get(heading) for line in lines)]
    return Table(used, [[line.get(heading, "") for heading in used] for line in lines], linked)


def layer_table(row: Row) -> Table:
    """An engine's layers with their times or, where none was timed, the graph's matmuls."""
    if row.layers[0].ms is None:
        return Table(["Node", "Multiplies in"], [[x.name, x.input_types] for x in row.layers])
    lines = [[figure(1000 * (x.ms or 0)), x.kind, x.input_types, x.name] for x in row.layers]
    return Table(["Microseconds", "Kind", "Reads", "Layer"], lines)


def trial_table(row: Row) -> Table:
    """What a search tried."""
    lines = [
        [
            str(trial.recipe),
            trial.fate,
            figure(trial.latency_ms, ms),
            figure(trial.alternated_ms, ms),
            figure(trial.relative_error, error),
            figure(trial.seconds),
            trial.reason,
        ]
        for trial in row.trials
    ]
    return Table(["Recipe", "Fate", "GPU ms", "ms in turns", "Error", "Seconds", "Reason"], lines)


def module_table(results: Results, model: str) -> Table:
    """For a model with `call`: where each module runs in each cell, and its share of the time."""
    rows = [row for row in results.results if row.model == model and row.modules]
    modules = [each for row in rows for each in row.modules]
    minor = {m.module: m.time_share for m in modules if not m.graph and m.time_share < MINOR_SHARE}
    minor = minor if len(minor) > MOST_MINOR else {}
    lines = {
        (each.module, each.graph, row.precision if each.graph else ""): [
            each.module,
            figure(each.calls, "{:,}".format),
            figure(each.time_share, "{:.0%}".format),
            f"{each.precision} engine" if each.graph else "PyTorch",
            row.precision if each.graph else "all",
            each.status or "unchanged",
            figure(each.relative_error, error),
            "" if each.graph else each.reason or "",
        ]
        for row in rows
        for each in row.modules
        if each.module not in minor
    }
    table = sorted(lines.values(), key=lambda line: (line[3] == "PyTorch", line[0]))
    if minor:
        share, why = figure(sum(minor.values()), "{:.0%}".format), "results.json has each reason."
        table.append(
            [f"{len(minor)} small ones", "", share, "PyTorch", "all", "unchanged", "", why]
        )
    if rows:
        shares = {each.module: each.time_share for each in modules}
        rest = figure(max(0.0, 1 - sum(shares.values())), "{:.0%}".format)
        table.append(["Outside any module", "", rest, "Python", "all", "unchanged", "", ""])
    headings = ["Module", "Calls", "Eager time", "Runs on", "Cell", "Status", "Error", "Why"]
    return Table(headings, table)


def stream_table(rows: list[Row]) -> Table:
    """Throughput on several streams at once."""
    lines = [
        [
            row.precision,
            figure(row.batch, str),
            row.verdict,
            figure(each.streams, str),
            figure(each.samples_per_second),
            figure(each.latency_ms.median, ms),
            figure(each.latency_ms.p99, ms),
        ]
        for row in rows
        for each in row.streams
    ]
    headings = ["Precision", "Batch", "Status", "Streams", "Samples/s", "GPU ms", "p99 ms"]
    return Table(headings, lines)


def has_no_error(row: Row) -> bool:
    """Whether an output was non-finite, missing or misshapen, so that its error has no size."""
    return bool(row.accuracy and row.accuracy.relative_error is None and row.accuracy.broken)


def _cells(row: Row, embeds: bool, speedup: float | None) -> dict[str, str]:
    accuracy, load = row.accuracy or Accuracy(), row.load_test
    outputs = accuracy.outputs.values() if embeds else ()
    cosine = min((each.min_cosine for each in outputs if each.min_cosine is not None), default=None)
    change = f" ({accuracy.top1.change:+.1f})" if accuracy.top1 else ""
    return {
        "Precision": row.precision,
        "Batch": figure(row.batch, str),
        "Status": f"{row.verdict} *" if row.recommended else row.verdict,
        "Checked on": row.validated_on or "",
        **{row.scores[name].heading(name): _score(row.scores[name]) for name in task_scores(row)},
        "Error": Figure("no number", math.inf)
        if has_no_error(row)
        else figure(accuracy.relative_error, error),
        "Least cosine": figure(cosine, "{:.5f}".format),
        "Agreement": figure(accuracy.any_agreement, percent),
        "Top-1": figure(
            accuracy.top1.actual if accuracy.top1 else None, lambda v: percent(v / 100) + change
        ),
        "Metric": figure(accuracy.metric, "{:.4g}".format),
        "Wrong under load": Figure(f"{load.wrong:,} of {load.runs:,}", load.wrong) if load else "",
        "Whole ms" if row.is_timed_whole else "GPU ms": _median(row.latency_ms),
        **{
            heading: figure(value, ms) if key.endswith("_ms") else figure(value)
            for key, heading, value in row.driver_columns
        },
        "Engine ms": figure(row.engine_ms, ms),
        "End-to-end ms": _median(row.end_to_end_ms),
        "Samples/s": figure(row.samples_per_second),
        "Items/s": figure(row.item_rate.items_per_second if row.item_rate else None),
        "vs library": figure(speedup, ratio),
        "MiB": figure(row.engine_bytes and row.engine_bytes / 2**20),
        "Multiply-adds": shares(row.multiply_add_share) if row.engine else "",
        "Weights": shares(row.weight_share) if row.engine else "",
    }


def _score(score: Score) -> str:
    if score.is_agreement:
        return figure(score.value, "{:.4f}".format if score.lower_is_better else percent)
    return figure(score.value, lambda value: f"{value:.4f} ({value - score.reference:+z.4f})")


def _median(times: Latency | None) -> str:
    return figure(times.median, ms) if times else ""


def _library_cells(speed: LibrarySpeed, is_timed_whole: bool) -> dict[str, str]:
    return {
        "Precision": f"PyTorch {speed.precision}",
        "Batch": figure(speed.batch, str),
        "Status": "baseline",
        "Checked on": "GPU",
        "Items/s": figure(speed.items_per_second),
        "Whole ms" if is_timed_whole else "GPU ms": figure(speed.eager_ms, ms),
    }


def _baseline_cells(run: Baseline) -> dict[str, str]:
    return {
        "Precision": "ONNX Runtime",
        "Batch": figure(run.batch, str),
        "Status": "baseline",
        "Checked on": "CPU",
        "End-to-end ms": _median(run.end_to_end_ms),
        "Samples/s": figure(run.samples_per_second),
    }
