"""The charts, as Plotly figures. A colour or a font is the name of a CSS variable, so that it follows the theme."""

from __future__ import annotations

import html
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from qcompiler.errors import printable
from qcompiler.ir.plan import Timeline
from qcompiler.log import Curve
from qcompiler.report.comparison import ActivationQuantizer, Finding, LayerComparison
from qcompiler.report.page.parts import Chart, anchor
from qcompiler.report.tables import size

BYTES = {"tickformat": "~s", "ticksuffix": "B", "rangemode": "tozero"}
_MOST_CHANNELS = 512  # points along a layer's channels
_LONGEST_LABEL = 70
_EXACT_DB = 100.0  # above it is the noise of float arithmetic, which would flatten the rest of a chart

Figure = dict[str, Any]


def label(name: str, longest: int = _LONGEST_LABEL) -> str:
    """Plotly reads tags in its labels."""
    name = printable(name)
    return html.escape(name if len(name) <= longest else f"…{name[1 - longest :]}", quote=False)


def figure(traces: Sequence[Figure], x: Figure, y: Figure, **more: Any) -> Figure:
    def axis(own: Figure) -> Figure:
        title = {"text": own.get("title", ""), "standoff": 8, "font": {"size": 11}}
        return {"gridcolor": "--grid", "linecolor": "--line", "zeroline": False, "automargin": True, **own} | {
            "title": title
        }

    layout = {
        "xaxis": axis({"showgrid": False, "showline": True, **x}),
        "yaxis": axis({"fixedrange": True, **y}),
        "margin": {"l": 10, "r": 14, "t": 28, "b": 10},
        "font": {"family": "--sans", "size": 11, "color": "--muted"},
        "paper_bgcolor": "--panel",
        "plot_bgcolor": "--panel",
        "hovermode": "closest",
        "hoverlabel": {"bgcolor": "--panel", "bordercolor": "--faint", "font": {"color": "--text", "family": "--sans"}},
        "showlegend": sum("name" in trace for trace in traces) > 1,
        "legend": {"orientation": "h", "x": 1, "xanchor": "right", "y": 1, "yanchor": "bottom"},
    }
    return {"data": list(traces), "layout": layout | more}


def line(x: Sequence[Any], y: Sequence[float | None], colour: str, mode: str = "lines", **more: Any) -> Figure:
    style = {"line": {"color": colour, "width": 2}, "marker": {"color": colour, "size": 6}}
    return {"type": "scatter", "mode": mode, "x": list(x), "y": rounded(y), **style, **more}


def bars(x: Sequence[Any], y: Sequence[float | None], colour: str | list[str], **more: Any) -> Figure:
    return {"type": "bar", "x": list(x), "y": rounded(y), "marker": {"color": colour, "line": {"width": 0}}, **more}


def rounded(values: Sequence[float | None]) -> list[float | None]:
    return [float(f"{each:.5g}") if each is not None and math.isfinite(each) else None for each in values]


def counting(title: str, most: int) -> Figure:
    """An axis of whole numbers."""
    return {"title": title, "tickformat": "d"} | ({"dtick": 1} if most < 10 else {})


def naming(names: Sequence[str], shown: Sequence[str], value: str) -> Figure:
    """What makes a point name its layer, and lead to that layer's row."""
    template = f"%{{hovertext}}<br>{value}<extra></extra>"
    return {"hovertext": list(map(label, shown)), "customdata": list(map(anchor, names)), "hovertemplate": template}


def pointer(x: float, y: float, text: str, rightward: bool) -> Figure:
    place = {"ax": 22 if rightward else -22, "ay": -14, "xanchor": "left" if rightward else "right"}
    style = {"font": {"color": "--text"}, "bgcolor": "--panel", "arrowcolor": "--muted", "arrowwidth": 1}
    return {"x": x, "y": y, "text": text, **place, **style}


def level(y: float, text: str) -> Figure:
    """A dashed line across the chart."""
    words = {"text": text, "textposition": "start", "yanchor": "bottom", "font": {"color": "--muted", "size": 11}}
    style = {"color": "--muted", "width": 1, "dash": "dash"}
    return {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": y, "y1": y, "line": style, "label": words}


def depth(
    layers: Sequence[LayerComparison], validation: Sequence[LayerComparison], findings: Sequence[Finding]
) -> Chart:
    def finite(values: Sequence[float]) -> list[float | None]:
        return [each if each < _EXACT_DB else None for each in values]

    steps, names = range(1, len(layers) + 1), [each.name for each in layers]
    shown, own = [each.scope or each.name for each in layers], [each.own_db for each in layers]
    hover = naming(names, shown, "%{fullData.name}: %{y:.1f} dB")
    total = finite([each.similarity.sqnr_db for each in layers])
    traces = [
        line(steps, total, "--first", "lines+markers" if len(layers) < 60 else "lines", name="all error", **hover),
        line(steps, finite(own), "--second", "markers", name="its own error", **hover),
    ]
    if validation:
        other = {each.tensor: each.similarity.sqnr_db for each in validation}
        values = finite([other.get(each.tensor, _EXACT_DB) for each in layers])
        traces.append(line(steps, values, "--third", name="on validation data", **hover))
    # A culprit's own SQNR may be the best of all, as that of boxes is, whose range ruins the scores beside them.
    shares = {name: sum(each.share for each in findings if each.layer == name) for name in names}
    places = sorted({names.index(name) for name in names if shares[name]}, key=lambda at: -shares[names[at]])
    caption, more = (
        "Lower is worse. A dot is what a layer adds by itself; click it to open its row.",
        Figure(),
    )
    if places:
        heights = [100 * shares[names[at]] for at in places]
        hover = naming([names[at] for at in places], [shown[at] for at in places], "%{y:.0f}% of the outputs' error")
        style: Figure = {"width": max(0.5, len(layers) / 100), "opacity": 0.55, "yaxis": "y2", "name": "findings"}
        traces.append(bars([at + 1 for at in places], heights, "--bad", **style, **hover))
        text = f"{label(shown[places[0]], 24)}: {heights[0]:.0f}%"
        mark = pointer(places[0] + 1, heights[0], text, places[0] < len(layers) / 2) | {"yref": "y2"}
        axis = {"overlaying": "y", "side": "right", "range": [0, 120], "tickvals": [0, 50, 100], "ticksuffix": "%"}
        plain = {"showgrid": False, "zeroline": False, "fixedrange": True, "automargin": True, "color": "--bad"}
        more = {"yaxis2": axis | plain, "annotations": [mark]}
        caption += " A red bar is a layer's share of the error at the outputs, which matters more."
    x = counting("layer, in the order of running", len(layers))
    return Chart("Error along the depth", caption, figure(traces, x, {"title": "SQNR, dB"}, **more))


def memory(schedule: Timeline, budget: float | None) -> Chart:
    cuts, peak = schedule.cuts, int(np.argmax(schedule.cuts))
    template = "%{hovertext}<br>%{y:.3s}B<extra></extra>"
    hover: Figure = {"hovertext": list(map(label, schedule.steps)), "hovertemplate": template}
    trace = line(range(1, len(cuts) + 1), cuts, "--first", fill="tozeroy", fillcolor="--wash", **hover)
    trace["line"] |= {"shape": "hvh", "width": 1.5}
    mark = pointer(peak + 1, cuts[peak], f"peak {size(cuts[peak])}", peak < len(cuts) / 2)
    shapes = ", ".join(f"'{name}' {'×'.join(map(str, shape))}" for name, shape in schedule.shapes.items())
    limits = [] if budget is None else [level(budget, "budget")]
    return Chart(
        "Live memory along the schedule",
        f"Activations that are held during each step, for {shapes}. The peak is at '{schedule.steps[peak]}'.",
        figure([trace], counting("step", len(cuts)), BYTES, annotations=[mark], shapes=limits),
    )


def histogram(quantizer: ActivationQuantizer, side: str) -> Chart | None:
    if (seen := quantizer.histogram) is None or not any(seen.counts):
        return None
    width = (seen.high - seen.low) / len(seen.counts) or 1.0
    middles = [seen.low + (index + 0.5) * width for index in range(len(seen.counts))]
    low, high = quantizer.range or (-math.inf, math.inf)
    # A value just past the range is only rounded, so red goes to the farthest bars, until they hold what is clipped.
    colours, left = ["--first"] * len(middles), round(quantizer.clipped * sum(seen.counts), 3)
    for beyond, index in sorted(((max(low - x, x - high), i) for i, x in enumerate(middles)), reverse=True):
        if left > 0 and beyond > -width / 2:
            colours[index], left = "--bad", left - seen.counts[index]
    hover = "%{x:.4g}: %{y:,} values<extra></extra>"
    trace = bars(middles, [each or None for each in seen.counts], colours, width=width, hovertemplate=hover)
    band = {"type": "rect", "yref": "paper", "x0": low, "x1": high, "y0": 0, "y1": 1, "layer": "below"}
    band |= {"fillcolor": "--wash", "line": {"color": "--first", "width": 1, "dash": "dot"}}
    caption = f"The band is the chosen range, {low:.4g} to {high:.4g}. It clips {percent(quantizer.clipped)}."
    counts = {"type": "log", "dtick": 1 + (max(seen.counts) > 1e5), "tickformat": "~s", "title": "values"}
    counts["range"] = [-0.3, math.log10(max(seen.counts)) + 0.2]
    return Chart(
        f"Histogram of the {side}",
        caption if quantizer.range else "Its range is chosen at run time.",
        figure([trace], {"title": "value"}, counts, shapes=[band] if quantizer.range else []),
    )


def scales(values: Sequence[float]) -> Chart | None:
    if len(values) < 2:
        return None
    run = -(-len(values) // _MOST_CHANNELS)
    starts, array = range(0, len(values), run), np.asarray(values)
    hover = {"hovertemplate": "channel %{x}: %{y:.3g}<extra></extra>"}
    caption = f"{len(values):,} channels, from {array.min():.3g} to {array.max():.3g}."
    if run == 1:
        traces = [bars(starts, values, "--third", **hover)]
    else:
        most, least = (each.reduceat(array, starts).tolist() for each in (np.maximum, np.minimum))
        traces = [bars(starts, most, "--faint", name="largest", **hover)]
        traces.append(bars(starts, least, "--third", name="least", **hover))
        caption += f" Each bar stands for {run}."
    x, y = counting("output channel", len(values)), {"title": "scale", "tickformat": ".2~g"}
    layout = {"barmode": "overlay", "bargap": 0.2 if len(values) < 100 else 0}
    return Chart("Scales of the weights", caption, figure(traces, x, y, **layout))


def training(curves: Sequence[Curve], kept_step: int | None = None) -> list[Chart]:
    """The losses share a chart."""
    groups: dict[str, list[Curve]] = {}
    for curve in (curve for curve in curves if curve.steps):
        groups.setdefault("loss" if curve.name.endswith("loss") else curve.name, []).append(curve)
    kept: Figure = {"type": "line", "yref": "paper", "x0": kept_step, "x1": kept_step, "y0": 0, "y1": 1}
    kept["line"] = {"color": "--muted", "width": 1, "dash": "dash"}
    caption = "By step." if kept_step is None else f"The result is from step {kept_step:,}, at the dashed line."
    found = []
    for name, own in groups.items():
        traces = [
            line(
                curve.steps,
                curve.values,
                "--first" if curve.name.startswith("training") else "--second",
                "lines+markers" if len(curve.steps) < 20 else "lines",
                name=curve.name,
                hovertemplate="step %{x}: %{y:.4g}<extra></extra>",
            )
            for curve in own
        ]
        x = counting("step", max(curve.steps[-1] for curve in own))
        drawn = figure(traces, x, {"title": name}, shapes=[] if kept_step is None else [kept])
        found.append(Chart(name[0].upper() + name[1:].partition(",")[0], caption, drawn))
    return found


def percent(share: float) -> str:
    return "0%" if not share else "<0.001%" if share < 1e-5 else f"{100 * share:.{2 if share < 0.1 else 3}g}%"
