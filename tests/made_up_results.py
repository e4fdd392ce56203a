"""Results with invented figures, for testing the report with no run."""

from datetime import UTC, datetime

from trtforge.core.config.release import Gate
from trtforge.core.records.hardware import Gpu, Machine, Runtime
from trtforge.core.records.library import LibrarySpeed, LibraryTiming, Parity
from trtforge.evaluate.benchmark.statistics import ItemRate, summarize
from trtforge.evaluate.validate.findings import Accuracy, OutputAccuracy, Score
from trtforge.report.collect import most_throughput, recommend
from trtforge.report.gate import over_budget
from trtforge.report.results import Baseline, ModelSummary, Results, Row
from trtforge.report.source import ModelSource

LIBRARY = "transformers 5.17.0"
FAULT = "They part at the resize, in item 3."
SHOWN = ["item: <b>a private \x1b[2J text</b>", "library: cat 0.92", "trtforge: dog 0.35"]
# Each precision's time at batch 1, relative error, and loss of mAP.
CELLS = {"fp32": (2.8, 1e-6, 0.0), "fp16": (0.49, 2e-3, 0.0025), "int8": (0.31, 0.08, 0.06)}
# For each batch size: the bundle's items a second, the library's, and eager PyTorch's time.
RATES = {1: (263, 87, 6.1), 8: (1210, 389, 6.9), 32: (640, 702, 14.2)}


def made_up(gpu=True, labelled=False, library=True, fault=False, budgets=None):
    """A detector whose int8 is the fastest and fails, and whose callers get most at batch 8."""
    rows = [_row(precision, batch, gpu, labelled) for batch in RATES for precision in CELLS]
    summary = ModelSummary(
        data="data/images",
        task="detection",
        labelled=labelled,
        evaluation_samples=100,
        calibration_samples=0,
        source=ModelSource(name="data/street.onnx", files={"data/street.onnx": "ab" * 32}),
    )
    if library:
        summary.parity = Parity(library=LIBRARY, items=32)
        summary.library = _library_timing(gpu)
    if fault:
        summary.parity = Parity(library=LIBRARY, items=32, fault=FAULT, shown=SHOWN)
        for row in rows:
            row.accuracy.model_faults = [FAULT]
    card = Gpu(name="Test GPU", compute_capability="9.0", memory_mib=1, driver="CUDA 13.0")
    runtime = Runtime(name="tensorrt-rtx", version="1.6.1")
    results = Results(
        results=rows,
        baselines=[
            Baseline(
                model="street", batch=n, end_to_end_ms=summarize([25 * n]), samples_per_second=40
            )
            for n in RATES
        ],
        models={"street": summary},
        machine=Machine(
            cpu="Test CPU", runtime=runtime, gpu=card if gpu else None, no_gpu_reason="No driver."
        ),
        timed_at=datetime(2030, 1, 2, 3, 4, tzinfo=UTC),
    )
    for group in results.groups().values():
        best = recommend(group, budgets or Gate())
        for row in (row for row in group if row.status == "passed"):
            row.recommended, row.refused = row is best, over_budget(row, budgets or Gate())
    summary.serving = most_throughput([row for row in rows if row.recommended], None)
    return results


def _library_timing(gpu):
    if not gpu:
        return LibraryTiming(library=LIBRARY, reason="There is no GPU.")
    speeds = [
        LibrarySpeed(batch=batch, precision="fp16", items_per_second=rate, eager_ms=eager_ms)
        for batch, (_, rate, eager_ms) in RATES.items()
    ]
    return LibraryTiming(library=LIBRARY, gpu="Test GPU", speeds=speeds)


def _row(precision, batch, gpu, labelled):
    ms, error, loss = CELLS[precision]
    reference, failed = 0.412 if labelled else 1, precision == "int8"
    score = Score(
        value=reference - loss, reference=reference, loss=loss, interval=(loss / 2, loss * 2)
    )
    row = Row(
        model="street",
        precision=precision,
        batch=batch,
        status="failed" if failed else "passed",
        reason="It loses boxes." if failed else None,
        validated_on="engine" if gpu else "emulation",
        engine=f"models/engines/street/{precision}/{batch}/model.engine",
        engine_bytes=6_000_000,
        accuracy=Accuracy(
            samples=100,
            relative_error=error,
            outputs={"boxes": OutputAccuracy(relative_error=error)},
            agreement=1 - 1.5 * loss,
            scores={"map": score},
        ),
    )
    if gpu:
        ms *= batch**0.5
        rate = RATES[batch][0] * (0.7 if precision == "fp32" else 1)
        alone = {"preprocessing": 4 * rate, "engine": 9 * rate, "postprocessing": 1.1 * rate}
        row.latency_ms = summarize([0.99 * ms, ms, 1.02 * ms])
        row.end_to_end_ms, row.samples_per_second = summarize([1.6 * ms]), 1000 * batch / ms
        row.item_rate = ItemRate(
            items_per_second=rate, decoded_on="cpu", alone=alone, bottleneck="postprocessing"
        )
    return row
