"""The page of `sweep`."""

from __future__ import annotations

from collections import Counter

from qcompiler.report.advice import Advice, Situation, advised, runnable
from qcompiler.report.frontier import Point, Sweep
from qcompiler.report.page import charts, layers, sections
from qcompiler.report.page.parts import (
    TONES,
    Card,
    Cell,
    Chart,
    Column,
    Drawer,
    Page,
    Row,
    Section,
    number,
    plural,
    table,
)
from qcompiler.report.run import Run
from qcompiler.report.tables import count, size

_SWEPT = {"weights": "weight_bytes", "activations": "activation_bytes", "total": "total_bytes"}


def of_sweep(sweep: Sweep) -> Page:
    least, most = sweep.points[0], sweep.points[-1]
    columns = [
        Column("Budget"),
        Column("Verdict"),
        *(Column(head, True) for head in _HEADS),
        Column("Frontier"),
        Column("Model"),
    ]
    rows = [Row(_cells(point), _drawer(point, sweep.run), point.budget) for point in sweep.points]
    good = [point for point in sweep.points if point.verdict is not None and point.verdict.level == "good"]
    named = [("Smallest", least), *(("Smallest good", each) for each in good[:1]), ("Largest", most)]
    cards = [_card(label, point, sweep) for label, point in named]
    score = [] if sweep.float_score is None else [f"Top-1 {sweep.float_score:.1f}%"]
    samples = plural(sweep.samples, "held-out sample" if sweep.held_out else "calibration sample")
    return Page(
        *sections.opening("sweep", sweep, sweep.run, advised(sweep, Situation(sweep.run, sweep.target))),
        f"For target '{sweep.target}', against the float model on {samples}.",
        [*cards, Card("Float", size(sweep.float_size_bytes), score)],
        [
            Section("Frontier", charts=_frontiers(sweep)),
            Section("Models", "Open a row for the command that makes it, and its widths.", table=table(columns, rows)),
            sections.run_section(sweep.run),
        ],
        sweep.notes,
    )


def _card(label: str, point: Point, sweep: Sweep) -> Card:
    figures = {"SQNR {:.1f} dB": point.sqnr_db, "{:.1f}% agreement": point.agreement, "Top-1 {:.1f}%": point.score}
    lines = [form.format(value) for form, value in figures.items() if value is not None]
    return Card(label, size(point.size_bytes), lines, share=point.size_bytes / sweep.float_size_bytes)


def _frontiers(sweep: Sweep) -> list[Chart]:
    key, found = sweep.points[0].budget.partition("=")[0], []
    measures = [("sqnr_db", "SQNR, dB", "Size and SQNR"), ("agreement", "agreement, %", "Size and agreement")]
    for field, axis, title in [*measures, ("score", "top-1, %", "Size and top-1")]:
        traces = []
        for name, on, colour in (
            ("on the frontier", True, "--first"),
            ("a smaller model is as good", False, "--faint"),
        ):
            own = [point for point in sweep.points if point.on_frontier == on and getattr(point, field) is not None]
            if budgets := [point.budget for point in own]:
                x, y = [getattr(each.usage, _SWEPT[key]) for each in own], [getattr(each, field) for each in own]
                hover = charts.naming(budgets, budgets, f"{axis}: %{{y:.1f}}")
                traces.append(charts.line(x, y, colour, "lines+markers" if on else "markers", name=name, **hover))
                traces[-1]["marker"]["size"] = 9
        if traces:
            lines = [charts.level(sweep.float_score, "float")] if field == "score" and sweep.float_score else []
            x_axis = {**charts.BYTES, "title": key, "rangemode": "normal"}
            drawn = charts.figure(traces, x_axis, {"title": axis}, shapes=lines)
            found.append(Chart(title, "Click a point to open its row.", drawn))
    return found


_HEADS = ("Mean bits", "Weights", "Activations", "BOPS", "File", "SQNR dB", "Agreement", "Top-1")


def _cells(point: Point) -> list[Cell]:
    usage = point.usage
    return [
        Cell(point.budget),
        Cell("") if point.verdict is None else Cell(point.verdict.level, tone=TONES[point.verdict.level]),
        number(usage.mean_weight_bits, "{:.2f}"),
        *(Cell(size(each), each) for each in (usage.weight_bytes, usage.activation_bytes)),
        Cell(count(usage.bops), usage.bops),
        Cell(size(point.size_bytes), point.size_bytes),
        layers.decibels(point.sqnr_db),
        *(number(each, "{:.1f}%") for each in (point.agreement, point.score)),
        Cell("yes" if point.on_frontier else "no"),
        Cell(point.file or ""),
    ]


def _drawer(point: Point, run: Run | None) -> Drawer:
    bits = [each if isinstance(each, int) else None for each in point.widths.values()]
    hover = {"hovertext": list(map(charts.label, point.widths)), "hovertemplate": "%{hovertext}: %{y}<extra></extra>"}
    trace = charts.bars(range(1, len(bits) + 1), bits, "--first", **hover)
    y = {"title": "bits", "tickvals": [0, *sorted(set(filter(None, bits)))]}
    tally = sorted(Counter(bits).items(), key=lambda item: item[0] or 32)
    caption = ", ".join(f"{n} at {each} bits" if each else f"{n} in float" for each, n in tally)
    chart = Chart("Widths", f"{caption}.", charts.figure([trace], charts.counting("tensor", len(bits)), y))
    said = "" if point.verdict is None else f"{point.verdict.level.capitalize()}. {point.verdict.reason}"
    advice = runnable(Advice(said, "This makes the model.", f"--budget {point.budget}"), run)
    return Drawer(charts=[chart] if bits else [], advice=[advice])
