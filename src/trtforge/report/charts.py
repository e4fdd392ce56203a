"""The page's charts, as Plotly figures. Only validated names and numbers go into them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import plotly.graph_objects as go

from trtforge.report.results import Results, Row
from trtforge.report.tables import has_no_error

# Okabe and Ito's colours, which stay apart for colour-blind readers and on dark backgrounds.
COLOURS = {
    "fp32": "#8a8f98", "tf32": "#56b4e9", "fp16": "#0072b2", "bf16": "#009e73",
    "int8": "#e69f00", "fp8": "#d55e00", "int4": "#b8a900",
}  # fmt: skip
OTHER, LIBRARY = "#cc79a7", "#a0703c"
SYMBOLS = {"passed": "circle", "refused": "circle-open", "failed": "x", "unsupported": "x"}
MEANINGS = {"x": "a cross did not pass", "circle-open": "a ring is refused by the gate"}
NO_NUMBER = "no number"
Chart = tuple[str, dict[str, Any]]


def charts(results: Results, model: str) -> list[Chart]:
    """Each chart's caption and figure."""
    rows = [row for row in results.results if row.model == model]
    timed, judged = [row for row in rows if row.latency_ms], [row for row in rows if row.accuracy]
    is_call = any(row.modules for row in rows)
    if not timed:
        on_cpu = [] if is_call else [_baseline(results, model)]
        return [*([_errors(judged)] if judged else []), *on_cpu]
    both = [row for row in timed if row.accuracy]
    timing = f"{_clock(rows)[0].upper()}{_clock(rows)[1:]} by batch size"
    return [
        *([_item_rates(results, rows)] if any(row.item_rate for row in rows) else []),
        *([_tradeoff(both)] if both else []),
        _by_batch(timing, "ms per batch", rows, lambda r: _median(r) or None),
        _by_batch(
            "The whole call" if is_call else "The engine alone, on prepared samples",
            "items a second" if is_call else "samples a second",
            rows,
            lambda r: r.samples_per_second,
        ),
        _spread(timed),
    ]


def pareto_front(rows: Sequence[Row]) -> list[Row]:
    """The rows fit to ship that no other beats in both time and error, the fastest first."""
    front: list[Row] = []
    fit = (row for row in rows if row.verdict == "passed")
    for row in sorted(fit, key=lambda row: (_median(row), _error(row))):
        if not front or _error(row) < _error(front[-1]):
            front.append(row)
    return front


class _ErrorAxis:
    """A log axis, with a labelled place below it for 0 and one above it for what has no size."""

    def __init__(self, rows: Sequence[Row]) -> None:
        errors = set(map(_error, rows))
        sized = [math.log10(error) for error in errors if 0 < error < math.inf] or [-3]
        low, high = math.floor(min(sized)), max(math.ceil(max(sized)), math.floor(min(sized)) + 1)
        self.places = {0.0: 10.0 ** (low - 1), math.inf: 10.0 ** (high + 1)}
        step = 1 + (high - low) // 8
        ticks = {10.0**power: f"1e{power}" for power in range(low, high + 1, step)}
        ticks |= {self.places[e]: "0" if e == 0 else NO_NUMBER for e in errors & {*self.places}}
        is_discrete = all(
            r.accuracy and r.accuracy.relative_error is None for r in rows if not has_no_error(r)
        )
        self.layout = {
            "title": "share that disagrees"
            if is_discrete and min(errors) < math.inf
            else "relative error",
            "type": "log",
            "tickvals": sorted(ticks),
            "ticktext": [ticks[value] for value in sorted(ticks)],
            "range": [math.log10(min(ticks)) - 0.3, math.log10(max(*ticks, 10.0**high)) + 0.4],
        }

    def place(self, row: Row) -> float:
        return self.places.get(_error(row), _error(row))

    def words(self, row: Row) -> str:
        error = NO_NUMBER if has_no_error(row) else f"{_error(row):.3g}"
        return f"batch {row.batch}, {row.verdict}, error {error}"


def _tradeoff(rows: Sequence[Row]) -> Chart:
    figure, axis = go.Figure(), _ErrorAxis(rows)
    for index, batch in enumerate(sorted({row.batch for row in rows})):
        front = pareto_front([row for row in rows if row.batch == batch])
        figure.add_scatter(
            x=list(map(_median, front)),
            y=list(map(axis.place, front)),
            mode="lines",
            line={"color": "#8a8f98", "dash": "dot", "width": 1},
            name="Pareto front",
            showlegend=index == 0,
            hoverinfo="skip",
        )
    for precision, group in _by_precision(rows).items():
        figure.add_scatter(
            x=list(map(_median, group)),
            y=list(map(axis.place, group)),
            text=[str(row.batch) for row in group],
            customdata=list(map(axis.words, group)),
            mode="markers+text",
            textposition="top center",
            cliponaxis=False,
            **_in_legend(figure, precision),
            marker={
                "color": COLOURS.get(precision, OTHER),
                "size": [15 if row.recommended else 9 for row in group],
                "symbol": ["star" if row.recommended else SYMBOLS[row.verdict] for row in group],
            },
            hovertemplate="%{customdata}<br>%{x:.3g} ms",
        )
    times = {"title": "ms per batch", **_log_ticks(list(map(_median, rows)))}
    return _finish(
        f"Error against {_clock(rows)}, by batch size{_key(rows)}", figure, times, axis.layout
    )


def _item_rates(results: Results, rows: Sequence[Row]) -> Chart:
    speeds = {s.batch: s.items_per_second for s in map(results.library_speed, rows) if s}
    library = go.Scatter(
        x=sorted(speeds),
        y=[speeds[batch] for batch in sorted(speeds)],
        mode="lines+markers",
        name="its own library",
        line={"color": LIBRARY, "dash": "dash"},
        marker={"symbol": "diamond", "size": 8},
    )
    return _by_batch(
        "What a caller gets, from raw items to answers",
        "items a second",
        rows,
        lambda row: row.item_rate.items_per_second if row.item_rate else None,
        [library] if speeds else [],
    )


def _by_batch(
    title: str,
    unit: str,
    rows: Sequence[Row],
    value: Callable[[Row], float | None],
    rivals: Sequence[Any] = (),
) -> Chart:
    figure, sizes = go.Figure(list(rivals)), sorted({row.batch for row in rows})
    for precision, group in _by_precision(rows).items():
        own = [next((row for row in group if row.batch == size), None) for size in sizes]
        if any(map(value, group)):
            figure.add_scatter(  # A cell that was never timed leaves a gap.
                x=sizes,
                y=[row and value(row) for row in own],
                mode="lines+markers",
                **_in_legend(figure, precision),
                line_color=COLOURS.get(precision, OTHER),
                marker={
                    "symbol": [SYMBOLS[row.verdict if row else "failed"] for row in own],
                    "size": 8,
                },
            )
    batches = {"title": "batch size", "type": "log", "tickvals": sizes}
    title += _key([row for row in rows if value(row)])
    return _finish(title, figure, batches, {"title": unit, "rangemode": "tozero"})


def _spread(rows: Sequence[Row]) -> Chart:
    figure = go.Figure(layout={"boxmode": "group"})
    parts = {"lowerfence": "min", "q1": "p25", "median": "median", "q3": "p75", "upperfence": "p99"}
    for precision, group in _by_precision(rows).items():
        figure.add_box(
            x=[str(row.batch) for row in group],
            name=precision,
            marker_color=COLOURS.get(precision, OTHER),
            hoverinfo="skip",  # Plotly would call the p99 "max".
            **{
                part: [100 * (getattr(row.latency_ms, key) / _median(row) - 1) for row in group]
                for part, key in parts.items()
            },
        )
    title = f"Spread of {_clock(rows)}s (minimum, quartiles, p99)"
    return _finish(
        title, figure, _batch_axis([row.batch for row in rows]), {"title": "% from the median"}
    )


def _errors(rows: Sequence[Row]) -> Chart:
    """A point for each cell, since a precision may pass at one batch size and not at another."""
    figure, axis = go.Figure(layout={"scattermode": "group", "scattergap": 0.6}), _ErrorAxis(rows)
    for precision, group in _by_precision(rows).items():
        figure.add_scatter(
            x=[str(row.batch) for row in group],
            y=list(map(axis.place, group)),
            customdata=list(map(axis.words, group)),
            hovertemplate="%{customdata}",
            mode="markers",
            **_in_legend(figure, precision),
            marker={
                "color": COLOURS.get(precision, OTHER),
                "symbol": [SYMBOLS[row.verdict] for row in group],
                "size": 13,
            },
        )
    where = ", emulated on the CPU" if rows[0].validated_on == "emulation" else ""
    batches = _batch_axis([row.batch for row in rows])
    return _finish(f"Error by batch size{where}{_key(rows)}", figure, batches, axis.layout)


def _in_legend(figure: Any, precision: str) -> dict[str, Any]:
    """Add a plain legend entry for a precision, and return the options that tie a trace to it.

    A trace's own entry would take its first point's symbol, and show that verdict as everyone's.
    """
    names = {"name": precision, "legendgroup": precision}
    marker = {"color": COLOURS.get(precision, OTHER), "symbol": "square", "size": 11}
    figure.add_scatter(x=[None], y=[None], mode="markers", marker=marker, showlegend=True, **names)
    return names | {"showlegend": False}


def _key(rows: Sequence[Row]) -> str:
    """What a chart's symbols mean, as the end of its caption."""
    used = {SYMBOLS[row.verdict] for row in rows}
    meanings = [meaning for symbol, meaning in MEANINGS.items() if symbol in used]
    return f" ({'; '.join(meanings)})" if meanings else ""


def _baseline(results: Results, model: str) -> Chart:
    runs = [run for run in results.baselines if run.model == model and run.samples_per_second]
    bars = go.Bar(
        x=[str(r.batch) for r in runs], y=[r.samples_per_second for r in runs], marker_color=OTHER
    )
    axes = _batch_axis([run.batch for run in runs]), {"title": "samples a second"}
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


def _batch_axis(sizes: Sequence[int]) -> dict[str, Any]:
    order = [str(size) for size in sorted(set(sizes))]
    return {
        "title": "batch size",
        "type": "category",
        "categoryorder": "array",
        "categoryarray": order,
    }


def _log_ticks(values: Sequence[float]) -> dict[str, Any]:
    """Ticks at 1, 2 and 5, over a range that is wide enough to hold at least two."""
    powers = range(math.floor(math.log10(min(values))) - 1, math.ceil(math.log10(max(values))) + 1)
    steps = [float(f"{step}e{power}") for power in powers for step in (1, 2, 5)]
    low, high = max(s for s in steps if s < min(values)), min(s for s in steps if s > max(values))
    ticks = [step for step in steps if low <= step <= high]
    span = [math.log10(low) - 0.03, math.log10(high) + 0.03]
    return {"type": "log", "tickvals": ticks, "ticktext": [f"{t:g}" for t in ticks], "range": span}


def _by_precision(rows: Sequence[Row]) -> dict[str, list[Row]]:
    ordered = sorted(rows, key=lambda row: row.batch)
    return {
        p: [r for r in ordered if r.precision == p]
        for p in dict.fromkeys(r.precision for r in rows)
    }


def _clock(rows: Sequence[Row]) -> str:
    return "whole time" if rows[0].is_timed_whole else "GPU time"


def _median(row: Row) -> float:
    return row.latency_ms.median if row.latency_ms else 0.0


def _error(row: Row) -> float:
    """The relative error or, for a model with no float output, the share that disagrees."""
    if not row.accuracy or has_no_error(row):
        return math.inf
    error = row.accuracy.relative_error
    return 1 - (row.accuracy.any_agreement or 0) if error is None else error
