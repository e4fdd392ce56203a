"""The page's charts, as Plotly figures. Only validated names and numbers go into them."""

from collections.abc import Callable, Sequence
from typing import Any

import plotly.graph_objects as go

from trtforge.report.results import Results, Row

# Okabe and Ito's colours, which stay apart for colour-blind readers and on dark backgrounds.
COLOURS = {
    "fp32": "#8a8f98", "tf32": "#56b4e9", "fp16": "#0072b2", "bf16": "#009e73",
    "int8": "#e69f00", "fp8": "#d55e00", "int4": "#b8a900",
}  # fmt: skip
OTHER = "#cc79a7"
FLOOR = 1e-7  # A log axis has no place for zero.
Chart = tuple[str, dict[str, Any]]


def charts(results: Results, model: str) -> list[Chart]:
    rows = [row for row in results.results if row.model == model]
    timed = [row for row in rows if row.latency_ms]
    if not timed:
        return [_errors(rows), _baseline(results, model)]
    return [
        _tradeoff([row for row in timed if _error(row)]),
        _by_batch("GPU time by batch size", "ms per batch", timed, _median),
        _by_batch(
            "Throughput by batch size", "samples per second", timed, lambda r: r.samples_per_second
        ),
        _spread(timed),
    ]


def pareto_front(rows: Sequence[Row]) -> list[Row]:
    """The passing rows that no other beats in both time and error, the fastest first."""
    front: list[Row] = []
    for row in sorted(
        (r for r in rows if r.status == "passed"), key=lambda r: (_median(r), _error(r))
    ):
        if not front or _error(row) < _error(front[-1]):
            front.append(row)
    return front


def _tradeoff(rows: Sequence[Row]) -> Chart:
    figure = go.Figure()
    for index, batch in enumerate(sorted({row.batch for row in rows})):
        front = pareto_front([row for row in rows if row.batch == batch])
        figure.add_scatter(
            x=list(map(_median, front)),
            y=list(map(_error, front)),
            mode="lines",
            line={"color": "#8a8f98", "dash": "dot", "width": 1},
            name="Pareto front",
            showlegend=index == 0,
            hoverinfo="skip",
        )
    for precision, group in _by_precision(rows).items():
        figure.add_scatter(
            x=list(map(_median, group)),
            y=list(map(_error, group)),
            text=[str(row.batch) for row in group],
            customdata=[row.status for row in group],
            mode="markers+text",
            textposition="top center",
            cliponaxis=False,
            name=precision,
            marker={
                "color": COLOURS.get(precision, OTHER),
                "size": [15 if row.recommended else 9 for row in group],
                "symbol": [
                    "star" if r.recommended else "circle" if r.status == "passed" else "x"
                    for r in group
                ],
            },
            hovertemplate="batch %{text}, %{customdata}<br>%{x:.3f} ms, error %{y:.1e}",
        )
    title = "Error against GPU time, by batch size (a cross failed)"
    # With no format, Plotly labels both 0.2 and 2 as "2".
    times = {"title": "ms per batch", "type": "log", "dtick": "D2", "tickformat": "~g"}
    return _finish(title, figure, times, _error_axis())


def _by_batch(
    title: str, unit: str, rows: Sequence[Row], value: Callable[[Row], float | None]
) -> Chart:
    figure = go.Figure()
    for precision, group in _by_precision(rows).items():
        figure.add_scatter(
            x=[row.batch for row in group],
            y=list(map(value, group)),
            name=precision,
            line_color=COLOURS.get(precision, OTHER),
            marker_symbol=["circle" if row.status == "passed" else "x" for row in group],
        )
    batches = {
        "title": "batch size",
        "type": "log",
        "tickvals": sorted({row.batch for row in rows}),
    }
    return _finish(title, figure, batches, {"title": unit, "rangemode": "tozero"})


def _spread(rows: Sequence[Row]) -> Chart:
    figure = go.Figure(layout={"boxmode": "group"})
    parts = {"lowerfence": "min", "q1": "p25", "median": "median", "q3": "p75", "upperfence": "p99"}
    for precision, group in _by_precision(rows).items():
        figure.add_box(
            x=[str(row.batch) for row in group],
            name=precision,
            marker_color=COLOURS.get(precision, OTHER),
            **{
                part: [100 * (getattr(row.latency_ms, key) / _median(row) - 1) for row in group]
                for part, key in parts.items()
            },
        )
    title = "Spread of GPU times (minimum, quartiles, p99)"
    return _finish(
        title, figure, {"title": "batch size", "type": "category"}, {"title": "% from the median"}
    )


def _errors(rows: Sequence[Row]) -> Chart:
    worst = {
        p: max(map(_error, group))
        for p, group in _by_precision(rows).items()
        if any(map(_error, group))
    }
    marker = {"color": [COLOURS.get(precision, OTHER) for precision in worst], "size": 14}
    figure = go.Figure(
        go.Scatter(x=list(worst), y=list(worst.values()), mode="markers", marker=marker)
    )
    return _finish("Error by precision, emulated on the CPU", figure, {}, _error_axis())


def _baseline(results: Results, model: str) -> Chart:
    runs = [run for run in results.baselines if run.model == model and run.samples_per_second]
    bars = go.Bar(
        x=[str(r.batch) for r in runs], y=[r.samples_per_second for r in runs], marker_color=OTHER
    )
    axes = {"title": "batch size", "type": "category"}, {"title": "samples per second"}
    return _finish("ONNX Runtime on the CPU, in fp32", go.Figure(bars), *axes)


def _finish(title: str, figure: Any, x: dict[str, Any], y: dict[str, Any]) -> Chart:
    grid = {"gridcolor": "rgba(128,128,128,.22)", "zeroline": False, "automargin": True}
    figure.update_layout(
        template="none",
        xaxis=x | grid,
        yaxis=y | grid,
        height=330,
        margin={"l": 10, "r": 10, "t": 10, "b": 10},
        legend={"orientation": "h", "y": 1.02, "yanchor": "bottom"},
        paper_bgcolor="rgba(0,0,0,0)",
        plot_bgcolor="rgba(0,0,0,0)",
    )
    return title, figure.to_plotly_json()


def _error_axis() -> dict[str, Any]:
    return {"title": "relative error", "type": "log", "tickformat": ".0e", "dtick": 1}


def _by_precision(rows: Sequence[Row]) -> dict[str, list[Row]]:
    ordered = sorted(rows, key=lambda row: row.batch)
    return {
        p: [r for r in ordered if r.precision == p]
        for p in dict.fromkeys(r.precision for r in rows)
    }


def _median(row: Row) -> float:
    return row.latency_ms.median if row.latency_ms else 0.0


def _error(row: Row) -> float:
    """Zero where none was measured."""
    error = row.accuracy.relative_error if row.accuracy else None
    return 0.0 if error is None else max(error, FLOOR)
