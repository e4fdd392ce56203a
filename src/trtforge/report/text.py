"""Results as the sentences that the terminal, the Markdown and the page share."""

from collections.abc import Iterator

from trtforge.core.precisions import calibrates
from trtforge.core.records.library import Parity
from trtforge.evaluate.benchmark.statistics import ItemRate
from trtforge.evaluate.benchmark.stopping import LATENCY
from trtforge.evaluate.validate.findings import Accuracy, ChangedAnswer
from trtforge.evaluate.validate.wording import percent
from trtforge.report.figures import ms, significant
from trtforge.report.results import Results, Row

LAUNCHING = (
    "trtforge launches an engine so that no kernel starts before the last has ended, and every "
    "time here is of that launch. A plain `enqueueV3` can give wrong outputs on a busy GPU, so a "
    "program that loads an engine itself must do as its bundle's `safe_launch.h` says."
)


def verdict(results: Results) -> str:
    """The report's title: what the gate says, and what comes of it."""
    count = sum(map(results.is_packaged, results.results))
    if results.gate == "closed":
        return "The gate is closed: nothing is packaged"
    if not count:
        return "The gate passed in emulation: nothing is packaged"
    return f"The gate passed: {count} bundle{'s' if count > 1 else ''} to ship"


def verdict_reason(results: Results) -> str:
    """Why the gate says so, and what the user may do about it."""
    missing: dict[str, list[str]] = {}
    for (model, batch), rows in results.groups().items():
        if not any(row.recommended for row in rows):
            missing.setdefault(model, []).append(str(batch))
    said = [
        f"{model} does not give its own library's answers."
        if (found := results.models[model].parity) and found.fault
        else f"{model} has no engine to ship at batch {', '.join(batches)}."
        for model, batches in missing.items()
    ]
    if said:
        return " ".join(said)
    chosen = [row for row in results.results if row.recommended]
    emulated = sum(row.validated_on != "engine" for row in chosen)
    if not emulated:
        return "Each model has an engine that passed on the GPU, at every batch size."
    which = "these engines" if emulated == len(chosen) else f"{emulated} of the engines"
    if results.allow_emulated:
        return f"No GPU has run {which}. Check each bundle on one, with `trtforge verify`."
    return f"No GPU has run {which}. Run on one, or set `package.allow_emulated`."


def date(results: Results) -> str:
    """When the latest timing was made. Empty where the results do not say."""
    when = results.timed_at
    return f"The latest timing is of {when:%Y-%m-%d at %H:%M} UTC." if when else ""


def parity(results: Results, model: str) -> str:
    """Whether a model's answers are its own library's, or why that is not known."""
    found, name = results.models[model].parity or Parity(), results.models[model].library_name
    if any(row.modules for row in results.results if row.model == model):
        said = ["The results of the whole call are compared with those that it gives in PyTorch."]
    elif found.fault:
        said = [found.fault]
    elif found.items:
        count, what = (found.answers, "answers") if found.answers else (found.items, "inputs")
        items = f"{count:,} raw item{'s' if count > 1 else ''}"
        more = f", and the inputs on {found.items:,}" if found.items > count else ""
        said = [f"At fp32, the {what} match those of {name} on {items}{more}."]
    else:
        said = [f"The answers were not compared with those of {name}.", found.unchecked or ""]
    return " ".join(_sentence(each) for each in (*said, *found.notes) if each)


def untimed_library(results: Results, model: str) -> str:
    """Why a model's library was not timed, unless that is said elsewhere."""
    summary = results.models[model]
    reason = summary.library.reason if summary.library and results.machine.gpu else None
    if not reason or (summary.parity and reason == summary.parity.unchecked):
        return ""
    return f"The library was not timed. {_sentence(reason)}"


def _sentence(text: str) -> str:
    return text if text.endswith((".", "?", "!")) else f"{text}."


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
        said += ". With no labels, scores measure agreement with the original, and not accuracy"
    return f"{said}. The model is {summary.source}." if summary.source else f"{said}."


def serving(results: Results, model: str) -> str:
    """The best batch size, and what it gives. Empty where no engine was timed."""
    way, limit = results.models[model].serving, results.max_p99_ms
    within = f" with p99 within {limit:g} ms" if limit else ""
    rows = [row for row in results.results if row.model == model and row.recommended]
    if way is None:
        timed = any(row.latency_ms for row in rows)
        return f"No recommended engine runs{within}." if timed else ""
    if rows[0].modules:
        return (
            f"The best batch size{within} is {way.batch}, in {way.precision}. The whole call gets "
            f"through {significant(way.samples_per_second)} items a second."
        )
    rate = next((row.item_rate for row in rows if row.batch == way.batch), None)
    # Stored results may have chosen by the engine alone, though they have a caller's rate.
    caller = f" {_from_items(rate)}" if rate and way.items_per_second else ""
    return (
        f"The best batch size{within} is {way.batch}, in {way.precision}.{caller} The engine "
        f"alone runs {significant(way.samples_per_second)} prepared samples a second on "
        f"{way.streams} stream{'s' * (way.streams > 1)}, at a p99 of {ms(way.p99_ms)} ms."
    )


def _from_items(rate: ItemRate) -> str:
    where = " on the GPU" * (rate.bottleneck == "preprocessing" and rate.decoded_on == "gpu")
    # Alone, reading files and decoding them take turns. In the whole they overlap.
    alone = rate.alone[rate.bottleneck]
    limit = f", which alone does {significant(alone)}" * (alone >= rate.items_per_second)
    said = (
        f"A caller gets {significant(rate.items_per_second)} items a second, from raw items to "
        f"answers. The bottleneck is the {rate.bottleneck}{where}{limit}."
    )
    if rate.without_buckets:
        gain = rate.items_per_second / rate.without_buckets
        said += f" With buckets that is {gain:.2f} times the rate of padding to the longest."
    return said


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
        return f"The precision lost the accuracy. `{diagnose}` ranks the layers by their errors."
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
            for counts in (accuracy.decisions, accuracy.choices):
                if counts and counts.changed and row.status == "passed":
                    texts.append(str(counts))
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
            key = (
                row.precision,
                row.verdict,
                row.accuracy.agreement,
                row.accuracy.changed_count,
                *samples,
            )
            alike.setdefault(key, []).append(row)
    found = []
    for first, *others in alike.values():
        batches = ", ".join(str(row.batch) for row in (first, *others))
        count = _changed_count(first.accuracy or Accuracy())
        found.append((f"{first.precision} at batch {batches} ({first.verdict}): {count}", first))
    return found


def _changed_count(accuracy: Accuracy) -> str:
    compared = accuracy.answer_count or accuracy.samples
    changed = accuracy.changed_count or round((1 - (accuracy.agreement or 0)) * compared)
    shown = len(accuracy.changed_answers or accuracy.changed)
    if shown >= changed:
        return f"{shown:,} changed, of {compared:,}"
    order = "worst" if accuracy.changed_answers else "first"
    return f"the {order} {shown} of {changed:,} that changed, of {compared:,}"


def change_counts(answer: ChangedAnswer) -> dict[str, str]:
    """The key to a changed answer's picture: the words for each kind of change in it."""
    return {
        kind: f"{count:,} of {answer.total:,} pixels differ ({percent(count / answer.total)})"
        if kind == "pixels"
        else f"{count:,} {'in place' if kind == 'same' else kind}"
        for kind, count in answer.counts.items()
    }
