"""The stored results of each cell to one table, with a recommendation per batch size."""

from collections.abc import Callable, Sequence
from itertools import product, zip_longest
from pathlib import Path
from typing import Protocol

from trtforge.core.config.release import Gate
from trtforge.core.errors import TrtforgeError
from trtforge.core.precisions import PRECISIONS, calibrates
from trtforge.core.records.library import LibraryTiming, Parity
from trtforge.evaluate.benchmark.limits import least_ms, time_shares
from trtforge.evaluate.benchmark.statistics import NOISE, Layer, Timing
from trtforge.evaluate.calls.records import CallValidation
from trtforge.evaluate.validate.rebuilt import REBUILT, shipped_engine
from trtforge.evaluate.validate.verdict import Validation
from trtforge.report.calls import add_call
from trtforge.report.gate import over_budget
from trtforge.report.results import Baseline, ModelSummary, PartSummary, Results, Row, Serving
from trtforge.report.settings import ReportSettings
from trtforge.report.text import refusal
from trtforge.runtime.manifest import ENGINE


class CellFolders(Protocol):
    """Where the stages left the results of one cell."""

    @property
    def engine(self) -> Path:
        """The build's."""

    @property
    def validation(self) -> Path:
        """The verdict's."""

    @property
    def timing(self) -> Path:
        """The benchmark's."""

    @property
    def baseline(self) -> Path:
        """That of ONNX Runtime's timing."""

    @property
    def parity(self) -> Path:
        """That of the comparison with the model's own library."""

    @property
    def library(self) -> Path:
        """That of the library's timing."""


def collect(settings: ReportSettings, folders: Callable[[str, str, int], CellFolders]) -> Results:
    """Cells come from the three lists, never from what lies on disk."""
    results = Results(
        results=[],
        machine=settings.machine,
        method=settings.method,
        allow_emulated=settings.allow_emulated,
        max_p99_ms=settings.report.max_p99_ms,
        versions=settings.versions,
        notes=settings.notes,
        inputs_digest=settings.inputs_digest,
    )
    dynamic: dict[tuple[str, str], list[Row]] = {}
    for model, batch, precision in product(
        settings.models, settings.batch_sizes, settings.precisions
    ):
        places = folders(model, precision, batch)
        if (places.validation / CallValidation.FILE).exists():
            add_call(results, (model, precision, batch), places.validation, places.timing)
            continue
        validation = Validation.load(places.validation)
        engine = shipped_engine(places.engine, places.validation / REBUILT)
        results.results.append(_row(validation, _dated(places.timing, results), batch, engine))
        if len(set(validation.manifest.batch_range)) > 1:
            dynamic.setdefault((model, precision), []).append(results.results[-1])
        _summarize(results.models, model, validation, settings.precisions)
        if precision == settings.precisions[0]:
            timing = _dated(places.baseline, results)
            results.baselines.append(Baseline(model=model, batch=batch, **dict(timing)))
    for model, source in settings.sources.items():
        results.models[model].source = source
    for model in settings.models:
        _add_library(results, model, folders(model, "", 0))
    for rows in dynamic.values():
        _share_engine([row for row in rows if row.engine])
    for row in results.results:
        if row.status == "passed" and (missed := over_budget(row, settings.budgets)):
            row.refused = missed
            row.notes.append(refusal(row))
    for rows in results.groups().values():
        if best := recommend(rows, settings.budgets):
            best.recommended = True
    for model, summary in results.models.items():
        chosen = [row for row in results.results if row.model == model and row.recommended]
        summary.serving = most_throughput(chosen, results.max_p99_ms)
    return results


def recommend(rows: Sequence[Row], budgets: Gate) -> Row | None:
    """The fastest that passed within the budgets. The more accurate wins a tie."""
    passed = [row for row in rows if row.status == "passed" and not over_budget(row, budgets)]
    timed = [(row.latency_ms.median, row) for row in passed if row.latency_ms]
    if not timed:
        return min(passed, key=lambda row: PRECISIONS[row.precision].rank, default=None)
    fastest = min(median for median, _ in timed)
    tied = [row for median, row in timed if median <= fastest * (1 + NOISE)]
    return min(tied, key=lambda row: (row.accuracy and row.accuracy.relative_error) or 0)


def most_throughput(rows: Sequence[Row], max_p99_ms: float | None) -> Serving | None:
    """The batch size and stream count within the limit. The lower p99 wins a tie.

    What a caller gets decides the batch size, where that was measured.
    """
    ways = [
        Serving(
            precision=row.precision,
            batch=row.batch,
            streams=streams,
            samples_per_second=rate,
            p99_ms=latency.p99,
            items_per_second=row.item_rate.items_per_second if row.item_rate else None,
        )
        for row in rows
        for streams, (rate, latency) in {
            1: (row.samples_per_second, row.latency_ms),
            **{each.streams: (each.samples_per_second, each.latency_ms) for each in row.streams},
        }.items()
        if rate and latency and (max_p99_ms is None or latency.p99 <= max_p99_ms)
    ]
    if most_items := max((way.items_per_second or 0 for way in ways), default=0):
        tied = [way for way in ways if (way.items_per_second or 0) * (1 + NOISE) >= most_items]
        batch = min(tied, key=lambda way: way.p99_ms).batch
        ways = [way for way in ways if way.batch == batch]
    most = max((way.samples_per_second for way in ways), default=0)
    tied = [way for way in ways if way.samples_per_second * (1 + NOISE) >= most]
    return min(tied, key=lambda way: way.p99_ms, default=None)


def _dated(folder: Path, results: Results) -> Timing:
    """Load a timing, and bring the results' date up to its own."""
    timing = Timing.load(folder)
    results.timed_at = max(filter(None, (results.timed_at, timing.timed_at)), default=None)
    return timing


def _row(validation: Validation, timing: Timing, batch: int, folder: Path) -> Row:
    manifest = validation.manifest
    checksum = manifest.sha256.get(ENGINE)
    if timing.engine_sha256 != checksum:
        raise TrtforgeError(
            f"the validation and the benchmark of {folder} are of different engines.",
            "Run `dvc repro`, with no target.",
        )
    decoding, rates = validation.gpu_decoding, {each.decoded_on: each for each in timing.item_rates}
    if decoding and decoding.kernels_passed is False:  # Both were timed with those kernels.
        rates = {}
    row = Row(
        model=manifest.model,
        precision=manifest.precision,
        batch=batch,
        status=validation.status,
        reason=validation.reason,
        validated_on=validation.validated_on,
        fault=validation.fault,
        load_test=validation.load_test,
        workaround=validation.workaround,
        repaired=validation.repaired,
        fp32_sums=validation.fp32_sums,
        engine=checksum and (folder / ENGINE).as_posix(),
        engine_sha256=checksum,
        engine_bytes=manifest.engine_bytes,
        build_seconds=manifest.build_seconds,
        latency_ms=timing.latency_ms,
        end_to_end_ms=timing.end_to_end_ms,
        samples_per_second=timing.samples_per_second,
        item_rate=rates.get("gpu" if decoding and decoding.passed else "cpu"),
        gpu_decoding=decoding,
        streams=timing.streams,
        conditions=timing.conditions,
        parts=[
            PartSummary(**part.model_dump(), ms=ms)
            for part, ms in zip_longest(manifest.interface.parts, timing.parts_ms)
            if manifest.interface.has_host_parts
        ],
        driver=manifest.interface.driver.name,
        driver_figures=timing.driver_figures or None,
        recipe=manifest.recipe,
        trials=validation.trials,
        gpu=timing.gpu or validation.gpu,
        device_memory_bytes=timing.device_memory_bytes,
        load_seconds=timing.load_seconds,
        multiply_add_share=validation.shares.multiply_adds,
        weight_share=validation.shares.weights,
        time_share=time_shares(timing.layers),
        accuracy=validation.accuracy,
        emulation=validation.emulation,
        layers=timing.layers
        or [Layer(name=n, input_types=t) for n, t in validation.shares.products.items()],
        notes=[*validation.notes, *timing.warnings],
    )
    if timing.card:
        shares = validation.shares
        row.least_ms = least_ms(timing.card, shares.work_of(batch), shares.product_bytes)
    if decoding and decoding.samples and not decoding.passed:
        row.notes.append(f"JPEG files are left to the CPU. Decoded on the GPU: {decoding.reason}")
    if row.status == "passed" and row.validated_on == "engine" and timing.reason:
        row.status, row.reason = (
            "unsupported",
            f"The engine failed while being timed: {timing.reason}",
        )
    return row


def _summarize(
    models: dict[str, ModelSummary], name: str, validation: Validation, precisions: Sequence[str]
) -> None:
    data = validation.dataset
    summary = ModelSummary(**{**dict(data), "notes": validation.model_notes})
    if not any(map(calibrates, precisions)):
        summary.calibration_samples = summary.held_out = 0
    elif all(map(calibrates, precisions)):
        summary.evaluation_samples, summary.held_out = data.evaluation_samples - data.held_out, 0
    summary.source_sha256 = validation.source_sha256
    names = models.setdefault(name, summary).class_names
    for sample in validation.accuracy.changed if validation.accuracy and data.classes else ():
        for number in (sample.label, sample.reference, sample.actual):
            if isinstance(number, int) and 0 <= number < len(data.classes):
                names[number] = data.classes[number]


def _add_library(results: Results, model: str, places: CellFolders) -> None:
    """A difference from the library is a fault of every engine. An idle stage leaves no record."""
    summary = results.models[model]
    if (places.library / LibraryTiming.FILE).exists():
        summary.library = LibraryTiming.load(places.library)
    if (places.parity / Parity.FILE).exists():
        summary.parity = Parity.load(places.parity)
    if fault := summary.parity and summary.parity.fault:
        for row in results.results:
            if row.model == model and row.accuracy:
                row.accuracy.model_faults.append(fault)


def _share_engine(rows: Sequence[Row]) -> None:
    """The rows of a dynamic engine name one file, and it is good only if it is good in all.

    A row with a workaround or a repair has a file of its own, which serves the whole range.
    """
    rebuilt = next((row for row in rows if row.workaround or row.is_repaired), None)
    rows = [row for row in rows if not (row.workaround or row.is_repaired)]
    bad = next((row for row in rows if row.status != "passed"), None)
    for row in rows:
        twins = [other for other in rows if other.engine_sha256 == row.engine_sha256]
        row.engine = twins[0].engine
        if len(twins) < len(rows):
            sizes = ", ".join(str(twin.batch) for twin in twins)
            row.notes.append(
                f"This file was validated only at batch size {sizes}. The others were validated "
                "on another build of the same graph."
            )
        if bad and row.status == "passed":
            row.status, row.fault = bad.status, bad.fault
            row.reason = f"This engine also serves batch size {bad.batch}, where: {bad.reason}"
        elif rebuilt and row.status == "passed":
            row.status, row.fault = "failed", "tensorrt" if rebuilt.workaround else "precision"
            cure = "has a workaround" if rebuilt.workaround else "is repaired"
            row.reason = (
                f"This engine also serves batch size {rebuilt.batch}, where it is wrong. That "
                f"row's engine {cure}, and serves this batch size too."
            )
