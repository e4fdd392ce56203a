"""Results as the sentences that the terminal, the Markdown and the page share."""

from collections.abc import Iterator

from trtforge.core.precisions import FULL_WIDTH, calibrates
from trtforge.evaluate.benchmark.stopping import LATENCY
from trtforge.evaluate.validate.findings import Accuracy
from trtforge.evaluate.validate.wording import percent
from trtforge.report.figures import ms, significant
from trtforge.report.results import Results, Row

LAUNCHING = (
    "trtforge launches an engine so that no kernel starts before the last has ended, and every "
    "time here is of that launch. A plain `enqueueV3` can give wrong outputs on a busy GPU, so a "
    "program that loads an engine itself must do as its bundle's `safe_launch.h` says."
)
DOUBTFUL_TOP1 = 60  # A little above guessing between two classes.


def machine(results: Results) -> str:
    """Where the figures come from."""
    host = results.machine
    if host.gpu:
        return f"Measured on {host.gpu.name} ({host.gpu.driver}) with {host.runtime}."
    return (
        f"No engine was run: {host.no_gpu_reason} Engines were built with {host.runtime}; "
        "accuracy is that of their graphs, emulated on the CPU."
    )


def timing_method(results: Results) -> str:
    """How long each engine was timed."""
    method = results.method
    warm_up = f"{method.warmup_ms:g} ms of warm-up"
    if method.duration_s is not None:
        return f"{warm_up}, then at least {method.duration_s:g} s and {method.iterations} runs."
    return (
        f"{warm_up}, then at least {LATENCY.runs} runs, until the median is known to "
        f"{LATENCY.tolerance:.1%}. A timing ends sooner if it has had {LATENCY.most_s:g} s and "
        f"{method.iterations} runs."
    )


def data(results: Results, model: str) -> str:
    """Which samples a model was judged on, and which model that was."""
    summary = results.models[model]
    kind = "labelled" if summary.labelled else "unlabelled"
    said = f"{summary.evaluation_samples:,} {kind} samples from {summary.data}"
    rows = [row for row in results.results if row.model == model]
    if summary.held_out:
        names = ", ".join(dict.fromkeys(r.precision for r in rows if calibrates(r.precision)))
        said += f". {summary.held_out:,} of them calibrate, and are left out for {names}"
    elif summary.calibration_samples:
        said += f", and {summary.calibration_samples:,} others for calibration"
    if not summary.labelled and any(row.scores.keys() - {"metric"} for row in rows):
        said += ". With no labels, the reference's answers stand in for them"
    return f"{said}. The model is {summary.source}." if summary.source else f"{said}."


def serving(results: Results, model: str) -> str:
    """Empty where no engine was timed."""
    way, limit = results.models[model].serving, results.max_p99_ms
    within = f" with p99 within {limit:g} ms" if limit else ""
    if way is None:
        timed = any(r.recommended and r.latency_ms for r in results.results if r.model == model)
        return f"No recommended engine runs{within}." if timed else ""
    return (
        f"Most throughput{within}: {way.precision} at batch {way.batch} on {way.streams} "
        f"stream{'s' * (way.streams > 1)}, {significant(way.samples_per_second)} samples per "
        f"second at a p99 of {ms(way.p99_ms)} ms. {from_items(results, model)}"
    ).strip()


def from_items(results: Results, model: str) -> str:
    """The most that a caller gets from raw items, and what holds it back."""
    rows = (row for row in results.results if row.model == model and row.recommended)
    rates = [(row.item_rate, row.batch) for row in rows if row.item_rate]
    if not rates:
        return ""
    rate, batch = max(rates, key=lambda each: each[0].items_per_second)
    where = " on the GPU" * (rate.bottleneck == "preprocessing" and rate.decoded_on == "gpu")
    # Alone, reading files and decoding them take turns. In the whole they overlap.
    alone = rate.alone[rate.bottleneck]
    limit = f", which alone does {significant(alone)}" * (alone >= rate.items_per_second)
    said = (
        f"From raw items to answers: {significant(rate.items_per_second)} a second, at batch "
        f"{batch}. The bottleneck is the {rate.bottleneck}{where}{limit}."
    )
    if rate.without_buckets:
        gain = rate.items_per_second / rate.without_buckets
        said += f" With buckets that is {gain:.2f} times the rate of padding to the longest."
    return said


def recommendation(rows: list[Row]) -> str:
    """Which engine to ship at one batch size, what it gains and what it costs."""
    best = next((row for row in rows if row.recommended), None)
    if best is None:
        return "no engine to ship."
    return f"{best.headline}. {gain(best, rows)} {cost(best)} {headroom(best)}".strip()


def headroom(row: Row) -> str:
    """How near an engine is to its card's limit, and where its time goes."""
    said = []
    if row.latency_ms and row.least_ms:
        bound = max(row.least_ms, key=row.least_ms.__getitem__)
        share = row.least_ms[bound] / row.latency_ms.median
        said.append(f"It runs at {share:.{int(share < 0.1)}%} of the card's limit, by {bound}.")
    if kinds := [f"{share:.0%} {kind}" for kind, share in row.time_share.items() if share >= 0.005]:
        said.append(f"Its time is {', '.join(kinds)}.")
    return " ".join(said)


def gain(best: Row, rows: list[Row]) -> str:
    """The recommended engine's speed, against the best at 32 bits."""
    if best.latency_ms is None:
        return "Not timed, so chosen as the likeliest to be fastest."
    # TF32 is what TensorRT gives an fp32 model unless told otherwise, so it is the fairer base.
    # The speed of an engine that is wrong is no base at all.
    bases = [
        (r.latency_ms.median, r.precision)
        for r in rows
        if r.latency_ms and r.precision in FULL_WIDTH and r.status == "passed"
    ]
    if best.precision in FULL_WIDTH or not bases:
        return f"{ms(best.latency_ms.median)} ms."
    median, name = min(bases)
    return (
        f"{ms(best.latency_ms.median)} ms, {median / best.latency_ms.median:.2f} times the speed "
        f"of {name}."
    )


def cost(best: Row) -> str:
    """What the recommended engine gives up in accuracy."""
    accuracy = best.accuracy or Accuracy()
    if accuracy.top1:
        low, high = accuracy.top1.interval
        text = (
            f"Top-1 changes by {accuracy.top1.change:+.2f} points (95%: {low:+.2f} to {high:+.2f})"
        )
    elif name := next(iter(task_scores(best)), None):
        score = accuracy.scores[name]
        text = f"{name} goes from {score.reference:.4f} to {score.value:.4f}"
        if score.interval:
            text += f" (95% of the loss: {score.interval[0]:+.4f} to {score.interval[1]:+.4f})"
    elif accuracy.metric is not None:
        text = f"The metric goes from {accuracy.reference_metric:.4g} to {accuracy.metric:.4g}"
    elif accuracy.agreement is not None:
        text = f"{percent(accuracy.agreement)} agreement with the reference"
    elif accuracy.relative_error is not None:
        text = f"Relative error {accuracy.relative_error:.1e}"
    else:
        text = f"{percent(accuracy.any_agreement or 0)} of values agree with the reference"
    text += ", by emulation." if best.validated_on == "emulation" else "."
    if accuracy.top1 and accuracy.top1.reference < DOUBTFUL_TOP1:
        text += (
            f" The reference itself scores only {accuracy.top1.reference:.1f}%: check the labels, "
            "classes and preprocess."
        )
    return text


def task_scores(row: Row) -> list[str]:
    """The names of a row's scores, but for those that the report has words of its own for."""
    return [name for name in row.scores if name not in ("top1", "top5", "metric")]


def next_step(row: Row) -> str:
    """What to do about a cell that failed."""
    if row.load_test and row.load_test.wrong:
        return (
            "Its kernels race with each other, which is TensorRT's fault and not the precision's. "
            "Try another precision or batch size, or another release of TensorRT."
        )
    if row.precision == "auto" and row.fault:
        if not row.trials:
            return "Remove the recipe from params.yaml to search for another."
        if all(trial.fate != "chosen" for trial in row.trials):
            return "No recipe met the budget, so use fp32 or a wider budget."
        return "Raise dataset.calibration_samples, on which the search judges, or pin a recipe."
    diagnose = f"trtforge diagnose {row.model} {row.precision}"
    if row.fault == "precision":
        return f"The precision lost the accuracy. `{diagnose}` finds the layers to keep."
    if row.fault == "tensorrt":
        return (
            f"The fault is TensorRT's: emulating the same graph does better. "
            f"`{diagnose} --reduce bug` finds the layer, and saves it for a bug report."
        )
    return ""


def refusal(row: Row) -> str:
    """Return the note for a row that passed, and misses a budget of the gate."""
    return " ".join(["The gate refuses this engine.", *row.refused])


def remarks(results: Results, model: str, problems: bool) -> Iterator[tuple[str, str]]:
    """The reasons for failures, or else the notes, each once with the cells that it concerns."""
    rows = [row for row in results.results if row.model == model]
    about: dict[str, list[Row]] = {}
    for row in rows:
        if problems:
            texts = [f"{row.reason} {next_step(row)}"] if row.reason else []
            texts += [refusal(row)] if row.refused else []
            texts += row.accuracy.model_faults if row.accuracy and not row.refused else []
        else:
            accuracy = row.accuracy or Accuracy()
            texts = [note for note in row.notes if note != refusal(row)]
            if accuracy.decisions and accuracy.decisions.changed and row.status == "passed":
                texts.append(str(accuracy.decisions))
            texts += [*(f"There are too few samples to decide {u}." for u in accuracy.undecided)]
            texts += [f"{text} The scores hold, and overrule that." for text in accuracy.overruled]
        for text in texts:
            about.setdefault(" ".join(text.split()), []).append(row)
    for text, group in about.items():
        names = []
        for precision in dict.fromkeys(row.precision for row in group):
            batches = [str(row.batch) for row in group if row.precision == precision]
            everywhere = len(batches) == sum(row.precision == precision for row in rows)
            names.append(precision if everywhere else f"{precision} at batch {', '.join(batches)}")
        yield "; ".join(names), text


def changed_predictions(rows: list[Row]) -> list[tuple[str, Row]]:
    """A heading and a row for each set of changed samples. Batch sizes that agree share one."""
    alike: dict[tuple[object, ...], list[Row]] = {}
    for row in sorted(rows, key=lambda row: row.status == "passed"):
        if row.accuracy and (row.accuracy.changed or row.accuracy.changed_answers):
            samples = [(each.index, each.actual) for each in row.accuracy.changed]
            samples += [(each.index, 0) for each in row.accuracy.changed_answers]
            key = (row.precision, row.status, row.accuracy.agreement, *samples)
            alike.setdefault(key, []).append(row)
    found = []
    for first, *others in alike.values():
        accuracy = first.accuracy or Accuracy()
        total = accuracy.changed_count or round((1 - (accuracy.agreement or 0)) * accuracy.samples)
        shown = len(accuracy.changed or accuracy.changed_answers)
        batches = ", ".join(str(row.batch) for row in (first, *others))
        count = f"{shown} of {total}" if shown < total else total
        found.append((f"{first.precision} at batch {batches} ({first.verdict}): {count}", first))
    return found
