"""What got worse between two sets of results, by more than noise explains."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from trtforge.evaluate.validate.findings import Accuracy, Score
from trtforge.evaluate.validate.verdict import COMPARABLE
from trtforge.evaluate.validate.wording import percent
from trtforge.report.figures import ms
from trtforge.report.results import ModelSummary, Results, Row
from trtforge.report.text import task_scores

ERROR_GROWTH = 2.0  # Two builds of one graph choose other kernels, and round in other places.
LEAST_ERROR = 1e-5
METRIC_NOISE = 0.01
SCORE_NOISE = 0.001
Z95 = 1.96


@dataclass
class Comparison:
    """What differs between two sets of results."""

    cells: int = 0
    regressions: list[str] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)
    changed_models: list[str] = field(default_factory=list)


def compare(before: Results, now: Results, latency_noise: float) -> Comparison:
    """Set the cells that both have side by side."""
    found, earlier = Comparison(), before.groups()
    old_gpu, gpu = (run.machine.gpu.name if run.machine.gpu else None for run in (before, now))
    same_method = before.method.cold_l2 == now.method.cold_l2
    timed = bool(gpu) and gpu == old_gpu and same_method
    if not timed:
        hardware = f"then on {old_gpu or 'no GPU'}, now on {gpu or 'no GPU'}"
        hardware = hardware if gpu or old_gpu else "neither run had a GPU"
        found.not_compared.append(f"timings: {hardware if same_method else 'cold_l2 differs'}.")
    for name in (name for name in now.models if name in before.models):
        if change := _model_change(before.models[name], now.models[name]):
            found.changed_models.append(f"{name}: {change}.")
    same_data = {
        name: summary.samples_sha256 == before.models[name].samples_sha256
        for name, summary in now.models.items()
        if name in before.models
    }
    found.not_compared += [
        f"the accuracy of {name}: its samples changed, or an older release recorded them."
        for name, s in same_data.items()
        if not s
    ]
    for (model, batch), rows in now.groups().items():
        old_rows = {row.precision: row for row in earlier.get((model, batch), ())}
        for row in (row for row in rows if row.precision in old_rows):
            old, found.cells = old_rows[row.precision], found.cells + 1
            worse = []
            if old.status == "passed" and row.status != "passed":
                worse = [f"it passed, and now is {row.status}. {row.reason}"]
            elif row.status == "passed" == old.status:
                worse += _accuracy(old, row) if same_data[model] else ()
                worse += _latency(old, row, latency_noise) if timed else ()
            found.regressions += [f"{model} {row.precision} batch {batch}: {w}" for w in worse]
        shipped, ships = (
            next((r for r in group if r.recommended), None) for group in (old_rows.values(), rows)
        )
        where = f"{model} batch {batch}"
        if shipped and not ships:
            found.regressions.append(f"{where}: there was an engine to ship, and now is none.")
        elif shipped and ships and timed and shipped.precision != ships.precision:
            found.regressions += [
                f"{where}: {ships.precision} ships in place of {shipped.precision}, and {text}"
                for text in _latency(shipped, ships, latency_noise)
            ]
    present = {(row.model, row.precision, row.batch) for row in now.results}
    found.not_compared += [
        f"{row.model} {row.precision} batch {row.batch}: it is no longer in params.yaml."
        for row in before.results
        if (row.model, row.precision, row.batch) not in present
    ]
    return found


def _model_change(then: ModelSummary, now: ModelSummary) -> str | None:
    if then.source and now.source:
        return now.source.change_from(then.source)
    # Stored results may name no source, and know only the export.
    is_other = then.source_sha256 and then.source_sha256 != now.source_sha256
    return "its exported graph or weights differ" if is_other else None


def _latency(old: Row, row: Row, noise: float) -> Iterator[str]:
    then, now = old.latency_ms, row.latency_ms
    apart = then and now and now.median_interval[0] > then.median_interval[1]
    if then and now and apart and now.median > then.median * (1 + noise):
        growth = now.median / then.median - 1
        yield f"GPU time went from {ms(then.median)} to {ms(now.median)} ms ({growth:+.1%})."


def _accuracy(old: Row, row: Row) -> Iterator[str]:
    then, now = old.accuracy or Accuracy(), row.accuracy or Accuracy()
    if then.top1 and now.top1:
        noise = math.hypot(*((c.interval[1] - c.interval[0]) / 2 for c in (then.top1, now.top1)))
        if then.top1.actual - now.top1.actual > noise:
            yield f"top-1 went from {then.top1.actual:.2f}% to {now.top1.actual:.2f}%."
    for name in (name for name in task_scores(row) if name in old.scores):
        yield from _score(name, old.scores[name], row.scores[name])
    if (was := then.any_agreement) is not None and (share := now.any_agreement) is not None:
        variance = sum(each * (1 - each) for each in (was, share))
        if was - share > Z95 * math.sqrt(variance / now.samples):
            yield f"agreement went from {percent(was)} to {percent(share)}."
    if then.metric is not None and now.metric is not None:
        sign = -1 if "metric" in row.scores and row.scores["metric"].lower_is_better else 1
        if sign * (then.metric - now.metric) > METRIC_NOISE * abs(then.metric):
            yield f"the metric went from {then.metric:.4g} to {now.metric:.4g}."
    growth = ERROR_GROWTH if old.validated_on == row.validated_on else COMPARABLE
    error, was = now.relative_error or 0, then.relative_error
    if was is not None and not task_scores(row) and error > max(LEAST_ERROR, growth * was):
        yield f"the relative error went from {was:.1e} to {error:.1e}."


def _score(name: str, then: Score, now: Score) -> Iterator[str]:
    """The samples are the same, so what noise there is comes from each engine's rounding."""
    if then.value is not None and now.value is not None:
        reaches = ((s.interval[1] - s.interval[0]) / 2 if s.interval else 0 for s in (then, now))
        worse = now.value - then.value if now.lower_is_better else then.value - now.value
        if worse > max(SCORE_NOISE, math.hypot(*reaches)):
            what = now.heading(name).lower()
            yield f"{what} went from {then.value:.4f} to {now.value:.4f}."
