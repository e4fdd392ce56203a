"""What the engine to ship at one batch size gains and costs: the report's first figures."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from trtforge.core.precisions import FULL_WIDTH, PRECISIONS
from trtforge.evaluate.benchmark.statistics import NOISE
from trtforge.evaluate.validate.findings import Accuracy, Score
from trtforge.evaluate.validate.wording import percent
from trtforge.report.figures import ms, ratio, significant
from trtforge.report.results import Results, Row
from trtforge.report.text import task_scores

BUNDLES = "models/package/bundles"
DOUBTFUL_TOP1 = 60  # A little above guessing between two classes.
NO_LABELS = "The data has no labels, so accuracy was not measured."


@dataclass
class Fact:
    """A figure, the words that complete it, and the sentences that define it."""

    kind: Literal["rate", "time", "accuracy"]
    figure: str
    label: str
    detail: str = ""
    is_bad: bool = False

    def __str__(self) -> str:
        return f"{self.figure} {self.label}. {self.detail}".strip()


@dataclass
class Card:
    """One model at one batch size."""

    batch: int
    best: Row | None
    """The recommended row, if any passed."""
    facts: list[Fact] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)
    bundle: str | None = None
    """Its folder, if it is packaged."""
    has_failures: bool = False

    def __str__(self) -> str:
        title = f"{self.best.headline}." if self.best else "no engine to ship."
        return " ".join([title, *map(str, self.facts), *self.cautions])


def cards(results: Results, model: str) -> list[Card]:
    """A model's card for each batch size."""
    return [card(results, rows) for (name, _), rows in results.groups().items() if name == model]


def card(results: Results, rows: Sequence[Row]) -> Card:
    """The card of the rows that compete at one batch size."""
    best = next((row for row in rows if row.recommended), None)
    found = Card(rows[0].batch, best, has_failures=any(row.verdict != "passed" for row in rows))
    if best is None:
        found.cautions = [f"{row.precision} {_fate(row)}." for row in rows]
        return found
    facts = (
        _rate(results, best),
        _time(results, best, rows),
        accuracy_lost(best, results.models[best.model].labelled),
    )
    found.facts = [fact for fact in facts if fact]
    if best.latency_ms is None:  # What was measured comes first.
        found.facts.reverse()
    found.cautions = [*_faster_engines(best, rows), *_doubts(best)]
    if results.is_packaged(best):
        found.bundle = f"{BUNDLES}/{best.model}_batch_{best.batch}"
    elif results.gate == "closed":
        found.cautions.append("It is not packaged while the gate is closed.")
    else:
        found.cautions.append("It is not packaged, since no GPU has run it.")
    return found


def accuracy_lost(row: Row, labelled: bool) -> Fact:
    """What an engine gives up, by the best evidence that there is."""
    accuracy, names = row.accuracy or Accuracy(), task_scores(row)
    unmeasured = "" if labelled else NO_LABELS
    if top1 := accuracy.top1:
        figure, label = f"{top1.change:+.2f}", "points of top-1 accuracy"
        detail = (
            f"It goes from {top1.reference:.2f}% to {top1.actual:.2f}%. The change's 95% interval "
            f"is {top1.interval[0]:+.2f} to {top1.interval[1]:+.2f}."
        )
    elif names and (score := accuracy.scores[names[0]]).value is not None:
        figure, label, detail = _score_change(names[0], score.value, score)
    elif accuracy.metric is not None and accuracy.reference_metric is not None:
        figure, label = f"{accuracy.metric - accuracy.reference_metric:+.4g}", "in your metric"
        detail = f"It goes from {accuracy.reference_metric:.4g} to {accuracy.metric:.4g}."
    elif accuracy.agreement is not None:
        figure, label = percent(accuracy.agreement), "agreement with the original"
        detail = unmeasured
    elif accuracy.relative_error is not None:
        figure, label = f"{accuracy.relative_error:.1e}", "relative error against the original"
        detail = unmeasured
    else:
        figure, label = percent(accuracy.any_agreement or 0), "of values agree with the original"
        detail = unmeasured
    if row.validated_on == "emulation":
        label += ", in emulation"
    return Fact("accuracy", figure, label, detail)


def _score_change(name: str, value: float, score: Score) -> tuple[str, str, str]:
    if score.is_agreement and score.lower_is_better:
        return f"{value:.4f}", f"{name} against the original's answers", NO_LABELS
    if score.is_agreement:
        return percent(value), f"agreement with the original, by {name}", NO_LABELS
    detail = f"It goes from {score.reference:.4f} to {value:.4f}."
    if score.interval:
        sign = 1 if score.lower_is_better else -1
        low, high = sorted(sign * loss for loss in score.interval)
        detail += f" The change's 95% interval is {low:+z.4f} to {high:+z.4f}."
    label = f"in {name}, where lower is better" if score.lower_is_better else f"in {name}"
    return f"{value - score.reference:+z.4f}", label, detail


def _rate(results: Results, best: Row) -> Fact | None:
    if best.item_rate is None:
        return None
    ours = significant(best.item_rate.items_per_second)
    theirs, speedup = results.library_speed(best), results.speedup(best)
    if theirs is None or speedup is None:
        detail = "From raw items to answers. No library was timed at this batch size."
        return Fact("rate", ours, "items a second", detail)
    detail = (
        f"{ours} items a second against its {significant(theirs.items_per_second)}, from raw "
        "items to answers."
    )
    if is_slower := round(speedup, 2) < 1:
        detail += " The bundle is slower."
    label = f"the speed of {results.models[best.model].library_name}"
    return Fact("rate", ratio(speedup), label, detail, is_slower)


def _time(results: Results, best: Row, rows: Sequence[Row]) -> Fact:
    if best.latency_ms is None:
        return Fact("time", "Not timed", "on a GPU", "It is chosen as the likeliest to be fastest.")
    median = best.latency_ms.median
    label = "a batch, with transfers" if best.is_timed_whole else "of GPU time a batch"
    fact = Fact("time", f"{ms(median)} ms", label)
    # TF32 is what TensorRT gives an fp32 model unless told otherwise, so it is the fairer base.
    # The speed of an engine that is wrong is no base at all.
    bases = [
        (row.latency_ms.median, row.precision)
        for row in rows
        if row.latency_ms and row.precision in FULL_WIDTH and row.status == "passed"
    ]
    if (theirs := results.library_speed(best)) and theirs.eager_ms:
        fact.detail = (
            f"Eager PyTorch takes {ms(theirs.eager_ms)} ms in {theirs.precision}, which is "
            f"{ratio(theirs.eager_ms / median)} as long."
        )
        fact.is_bad = theirs.eager_ms < median
    elif bases and best.precision not in FULL_WIDTH:
        base_ms, name = min(bases)
        fact.detail = (
            f"The {name} engine takes {ms(base_ms)} ms, which is {ratio(base_ms / median)} as long."
        )
    return fact


def _faster_engines(best: Row, rows: Sequence[Row]) -> Iterator[str]:
    for row in (row for row in rows if row.verdict != "passed"):
        if best.latency_ms and row.latency_ms:
            if row.latency_ms.median * (1 + NOISE) < best.latency_ms.median:
                faster = f"{row.precision} is faster, at {ms(row.latency_ms.median)} ms"
                yield f"{faster}, but {_fate(row)}."
        elif PRECISIONS[row.precision].rank < PRECISIONS[best.precision].rank:
            yield f"{row.precision} may be faster, but {_fate(row)}."


def _doubts(best: Row) -> Iterator[str]:
    accuracy = best.accuracy or Accuracy()
    if accuracy.overruled:
        yield f"A limit was overruled, since the scores hold. {accuracy.overruled[0]}"
    if accuracy.top1 and accuracy.top1.reference < DOUBTFUL_TOP1:
        yield (
            f"The reference itself scores only {accuracy.top1.reference:.1f}%: check the labels, "
            "classes and preprocess."
        )


def _fate(row: Row) -> str:
    fates = {"refused": "is refused by the gate", "unsupported": "is unsupported"}
    return fates.get(row.verdict, row.verdict)
