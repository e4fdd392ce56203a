"""`results.csv` for spreadsheets and `dvc plots`, and `metrics.json` for `dvc metrics`."""

import csv
import json
from pathlib import Path
from typing import Any

from trtforge.report.figures import shares
from trtforge.report.results import Results, Row
from trtforge.report.text import task_scores

STATISTICS = ("median", "min", "max", "mean", "p90", "p95", "p99")
METRICS = (
    "status",
    "validated_on",
    "relative_error",
    "agreement",
    "top1",
    "metric",
    "latency_median_ms",
    "samples_per_second",
    "items_per_second",
    "speedup",
)
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_csv(results: Results, file: Path) -> None:
    """A line for each cell."""
    lines = [
        {key: _as_text(value) for key, value in _flat(results, row).items()}
        for row in results.results
    ]
    with file.open("w", encoding="utf-8", newline="") as stream:
        headings = list(dict.fromkeys(key for line in lines for key in line))
        writer = csv.DictWriter(stream, headings, lineterminator="\n")
        writer.writeheader()
        writer.writerows(lines)


def write_metrics(results: Results, file: Path) -> None:
    """The few figures that are worth a diff, by model, precision and batch size."""
    metrics: dict[str, Any] = {}
    for row in results.results:
        flat = _flat(results, row)
        cell = {key: flat[key] for key in (*METRICS, *task_scores(row)) if flat[key] is not None}
        metrics.setdefault(row.model, {}).setdefault(row.precision, {})[f"batch_{row.batch}"] = cell
    file.write_text(json.dumps(metrics, indent=1) + "\n")


def _flat(results: Results, row: Row) -> dict[str, Any]:
    accuracy, library = row.accuracy, results.library_speed(row)
    scores = {name: row.scores[name] for name in task_scores(row)}
    return {
        "cell": f"{row.model} {row.precision} {row.batch}",
        **row.model_dump(
            include={"model", "precision", "batch", "status", "validated_on", "recommended"}
        ),
        "relative_error": accuracy and accuracy.relative_error,
        "agreement": accuracy and accuracy.any_agreement,
        "top1": accuracy and accuracy.top1 and accuracy.top1.actual,
        "top1_change": accuracy and accuracy.top1 and accuracy.top1.change,
        "metric": accuracy and accuracy.metric,
        **{f"latency_{key}_ms": getattr(row.latency_ms, key, None) for key in STATISTICS},
        **{f"end_to_end_{key}_ms": getattr(row.end_to_end_ms, key, None) for key in STATISTICS},
        "samples_per_second": row.samples_per_second,
        "engine_bytes": row.engine_bytes,
        "device_memory_bytes": row.device_memory_bytes,
        "build_seconds": row.build_seconds,
        "load_seconds": row.load_seconds,
        "multiply_adds": shares(row.multiply_add_share),
        "weights": shares(row.weight_share),
        "engine": row.engine,
        "reason": row.reason and " ".join(row.reason.split()),
        "refused": " ".join(row.refused) or None,
        "gpu": row.gpu,
        "runs_under_load": row.load_test and row.load_test.runs,
        "wrong_under_load": row.load_test and row.load_test.wrong,
        "packaged": results.is_packaged(row),
        "items_per_second": row.item_rate and row.item_rate.items_per_second,
        "library_items_per_second": library and library.items_per_second,
        "speedup": results.speedup(row),
        "eager_ms": library and library.eager_ms,
        **{key: value for key, _, value in row.driver_columns},
        **{name: score.value for name, score in scores.items()},
        # With no labels the reference has no score of its own.
        **{f"reference_{n}": None if s.is_agreement else s.reference for n, s in scores.items()},
    }


def _as_text(value: Any) -> Any:
    """Keep a spreadsheet from taking text for a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(FORMULA_STARTS) else value
