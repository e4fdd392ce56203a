"""Results as the words and figures that the terminal, the Markdown and the page share."""

from collections.abc import Iterator
from dataclasses import dataclass

from trtforge.precisions import FULL_WIDTH
from trtforge.report.results import Results, Row
from trtforge.validate.findings import Accuracy

HEADINGS = (
    "Precision", "Batch", "Status", "Checked on", "Error", "Least cosine", "Agreement", "Top-1",
    "GPU ms", "End-to-end ms", "Samples/s", "MiB", "Multiply-adds", "Weights",
)  # fmt: skip
BASELINE = "ONNX Runtime"
DOUBTFUL_TOP1 = 60  # A little above guessing between two classes.


@dataclass
class Table:
    headings: list[str]
    rows: list[list[str]]


def table(results: Results, model: str) -> Table:
    """One model's rows, without the columns that are empty in all of them."""
    lines, embeds = [], results.models[model].task == "embedding"
    for baseline in (b for b in results.baselines if b.model == model):
        lines += [_cells(row, embeds) for row in results.groups()[model, baseline.batch]]
        if baseline.end_to_end_ms:
            speed = [ms(baseline.end_to_end_ms.median), f"{baseline.samples_per_second:,.0f}"]
            lines.append(
                [BASELINE, str(baseline.batch), "baseline", "CPU", *[""] * 5, *speed, "", "", ""]
            )
    used = [index for index in range(len(HEADINGS)) if any(line[index] for line in lines)]
    return Table([HEADINGS[i] for i in used], [[line[i] for i in used] for line in lines])


def machine(results: Results) -> str:
    host = results.machine
    if host.gpu:
        return f"Measured on {host.gpu.name} ({host.gpu.driver}) with {host.runtime}."
    return (
        f"No engine was run: {host.no_gpu_reason} Engines were built with {host.runtime}; "
        "accuracy is that of their graphs, emulated on the CPU."
    )


def data(results: Results, model: str) -> str:
    summary = results.models[model]
    kind = "labelled" if summary.labelled else "unlabelled"
    return (
        f"{summary.evaluation_samples:,} {kind} samples from {summary.data}, and "
        f"{summary.calibration_samples:,} others for calibration."
    )


def layer_table(row: Row) -> Table:
    if row.layers[0].ms is None:
        return Table(["Node", "Multiplies in"], [[x.name, x.input_types] for x in row.layers])
    lines = [[f"{1000 * (x.ms or 0):.1f}", x.input_types, x.name] for x in row.layers]
    return Table(["Microseconds", "Reads", "Layer"], lines)


def trial_table(row: Row) -> Table:
    lines = [
        [
            str(trial.recipe),
            trial.fate,
            ms(trial.latency_ms) if trial.latency_ms else "",
            ms(trial.alternated_ms) if trial.alternated_ms else "",
            "" if trial.relative_error is None else f"{trial.relative_error:.1e}",
            f"{trial.seconds:.1f}",
            trial.reason,
        ]
        for trial in row.trials
    ]
    return Table(["Recipe", "Fate", "GPU ms", "ms in turns", "Error", "Seconds", "Reason"], lines)


def stream_table(rows: list[Row]) -> Table:
    lines = [
        [
            row.precision,
            str(row.batch),
            str(each.streams),
            f"{each.samples_per_second:,.0f}",
            ms(each.latency_ms.median),
            ms(each.latency_ms.p99),
        ]
        for row in rows
        for each in row.streams
    ]
    return Table(["Precision", "Batch", "Streams", "Samples/s", "GPU ms", "p99 ms"], lines)


def serving(results: Results, model: str) -> str:
    """Empty where no engine was timed."""
    way, limit = results.models[model].serving, results.max_p99_ms
    within = f" with p99 within {limit:g} ms" if limit else ""
    if way is None:
        timed = any(r.recommended and r.latency_ms for r in results.results if r.model == model)
        return f"No recommended engine runs{within}." if timed else ""
    return (
        f"Most throughput{within}: {way.precision} at batch {way.batch} on {way.streams} "
        f"stream{'s' * (way.streams > 1)}, {way.samples_per_second:,.0f} samples per second at a "
        f"p99 of {ms(way.p99_ms)} ms."
    )


def recommendation(rows: list[Row]) -> str:
    """Which engine to ship at one batch size, what it gains and what it costs."""
    best = next((row for row in rows if row.recommended), None)
    return f"{best.precision}. {gain(best, rows)} {cost(best)}" if best else "no engine to ship."


def gain(best: Row, rows: list[Row]) -> str:
    if best.latency_ms is None:
        return "Not timed, so chosen as the likeliest to be fastest."
    # TF32 is what TensorRT gives an fp32 model unless told otherwise, so it is the fairer base.
    bases = [
        (r.latency_ms.median, r.precision)
        for r in rows
        if r.latency_ms and r.precision in FULL_WIDTH
    ]
    if best.precision in FULL_WIDTH or not bases:
        return f"{ms(best.latency_ms.median)} ms."
    median, name = min(bases)
    return (
        f"{ms(best.latency_ms.median)} ms, {median / best.latency_ms.median:.2f} times the speed "
        f"of {name}."
    )


def cost(best: Row) -> str:
    accuracy = best.accuracy or Accuracy()
    if accuracy.top1:
        low, high = accuracy.top1.interval
        text = (
            f"Top-1 changes by {accuracy.top1.change:+.2f} points (95%: {low:+.2f} to {high:+.2f})"
        )
    elif accuracy.metric is not None:
        text = f"The metric goes from {accuracy.reference_metric:.4g} to {accuracy.metric:.4g}"
    elif accuracy.agreement is not None:
        text = f"{accuracy.agreement:.1%} agreement with the reference"
    elif accuracy.relative_error is not None:
        text = f"Relative error {accuracy.relative_error:.1e}"
    else:
        least = min((output.agreement or 0 for output in accuracy.outputs.values()), default=0)
        text = f"{least:.1%} of values agree with the reference"
    text += ", by emulation." if best.validated_on == "emulation" else "."
    if accuracy.top1 and accuracy.top1.reference < DOUBTFUL_TOP1:
        text += (
            f" The reference itself scores only {accuracy.top1.reference:.1f}%: check the labels, "
            "classes and preprocess."
        )
    return text


def next_step(row: Row) -> str:
    if row.precision == "auto" and row.fault:
        if not row.trials:
            return "Remove the recipe from params.yaml to search for another."
        if all(trial.fate != "chosen" for trial in row.trials):
            return "No recipe met the budget, so use fp32 or a wider budget."
        return "Raise dataset.calibration_samples, on which the search judges, or pin a recipe."
    diagnose = f"`trtforge diagnose {row.model} {row.precision}`"
    if row.fault == "precision":
        return f"The precision lost the accuracy. {diagnose} finds the layers to keep."
    if row.fault == "tensorrt":
        return (
            f"TensorRT lost the accuracy: emulating the same graph does better. {diagnose} finds "
            "the layer, and --reduce writes a bug report."
        )
    return ""


def remarks(results: Results, model: str, problems: bool) -> Iterator[tuple[str, str]]:
    """The reasons for failures, or else the notes, each once with the cells that it concerns."""
    rows = [row for row in results.results if row.model == model]
    about: dict[str, list[Row]] = {}
    for row in rows:
        if problems:
            texts = [f"{row.reason} {next_step(row)}"] if row.reason else []
        else:
            undecided = row.accuracy.undecided if row.accuracy else []
            texts = [*row.notes, *(f"There are too few samples to decide {u}." for u in undecided)]
        for text in texts:
            about.setdefault(" ".join(text.split()), []).append(row)
    for text, group in about.items():
        names = []
        for precision in dict.fromkeys(row.precision for row in group):
            batches = [str(row.batch) for row in group if row.precision == precision]
            everywhere = len(batches) == sum(row.precision == precision for row in rows)
            names.append(precision if everywhere else f"{precision} at batch {', '.join(batches)}")
        yield "; ".join(names), text


def shares(by_type: dict[str, float]) -> str:
    """A type that is present never shows as 0%, nor one that is not alone as 100%."""

    def percent(share: float) -> str:
        return "<1%" if share < 0.005 else ">99%" if 0.995 <= share < 1 else f"{share:.0%}"

    if len(by_type) == 1:
        return next(iter(by_type))
    return ", ".join(f"{percent(share)} {kind}" for kind, share in by_type.items())


def _cells(row: Row, embeds: bool) -> list[str]:
    accuracy = row.accuracy
    top1 = accuracy and accuracy.top1
    outputs = accuracy.outputs.values() if accuracy and embeds else ()
    cosines = [output.min_cosine for output in outputs if output.min_cosine is not None]
    return [
        row.precision,
        str(row.batch),
        f"{row.status} *" if row.recommended else row.status,
        row.validated_on or "",
        f"{accuracy.relative_error:.1e}"
        if accuracy and accuracy.relative_error is not None
        else "",
        f"{min(cosines):.5f}" if cosines else "",
        f"{accuracy.agreement:.1%}" if accuracy and accuracy.agreement is not None else "",
        f"{top1.actual:.1f}% ({top1.change:+.1f})" if top1 else "",
        ms(row.latency_ms.median) if row.latency_ms else "",
        ms(row.end_to_end_ms.median) if row.end_to_end_ms else "",
        f"{row.samples_per_second:,.0f}" if row.samples_per_second else "",
        f"{row.engine_bytes / 2**20:.1f}" if row.engine_bytes else "",
        shares(row.multiply_add_share) if row.engine else "",
        shares(row.weight_share) if row.engine else "",
    ]


def ms(value: float) -> str:
    return f"{value:.3f}" if value < 10 else f"{value:.1f}"
