"""The page of `prune`."""

from __future__ import annotations

from collections.abc import Sequence

from qcompiler.report.advice import Situation, advised
from qcompiler.report.page import charts, sections
from qcompiler.report.page.parts import Card, Cell, Chart, Column, Drawer, Page, Row, Section, number, plural, table
from qcompiler.report.pruning import PrunedLayer, PruningReport
from qcompiler.report.tables import count

_MOST_POINTS = 512  # of a layer's scores


def of_pruning(report: PruningReport) -> Page:
    old, new = report.before, report.after
    work = new.macs / max(old.macs, 1)
    cards = [
        *sections.quality_cards(report.outputs),
        sections.score_card(report.score, report.float_score, "Top-1"),
        sections.size_card(new.size_bytes, old.size_bytes),
        Card("MACs", count(new.macs), [f"{work:.0%} of {count(old.macs)}"], share=work),
        sections.latency_card(new.latency_ms, old.latency_ms),
        *(
            sections.budget_card(b.key, b.asked, b.used, b.limit, f"{b.text(b.used)} of {b.text(b.limit)}")
            for b in report.budgets
        ),
    ]
    total, kept = sum(each.channels for each in report.layers), sum(each.kept for each in report.layers)
    samples = plural(report.samples, "held-out sample" if report.held_out else "calibration sample")
    how = f"{'your function' if report.method == 'function' else report.method} scores"
    columns = [Column("Layer"), Column("#", True), Column("Op"), Column("Channels", True), Column("Kept", True)]
    columns += [Column("Share kept", True), Column("Group", True, "Layers of one group lose channels together")]
    rows = [_row(layer, place) for place, layer in enumerate(report.layers, 1)]
    return Page(
        *sections.opening("prune", report, report.run, advised(report, Situation(report.run, report.target))),
        f"{total - kept:,} of {total:,} channels were removed by {how}{', and the rest repaired' * report.repaired}. "
        f"Checked against the original on {samples}.",
        cards,
        [
            sections.outputs_section(report.outputs),
            Section("Channels", charts=[_channels(report.layers)] if report.layers else []),
            Section("Layers", "Open a row for its scores.", table=table(columns, rows, "Filter by layer or op")),
            sections.passes_section("Stages", report.seconds),
            sections.run_section(report.run),
        ],
        report.notes,
    )


def _channels(layers: Sequence[PrunedLayer]) -> Chart:
    steps, names = range(1, len(layers) + 1), [layer.name for layer in layers]
    hover = charts.naming(names, names, "%{fullData.name}: %{y}")
    traces = [
        charts.bars(steps, [layer.kept for layer in layers], "--first", name="kept", **hover),
        charts.bars(steps, [layer.channels - layer.kept for layer in layers], "--faint", name="removed", **hover),
    ]
    drawn = charts.figure(traces, charts.counting("layer", len(layers)), {"title": "channels"}, barmode="stack")
    return Chart("Channels of each layer", "Click a bar to open its row.", drawn)


def _row(layer: PrunedLayer, place: int) -> Row:
    share = layer.kept / max(layer.channels, 1)
    cells = [
        Cell(layer.name, under=f"left whole: {layer.reason}" if layer.reason else ""),
        number(place, "{}"),
        Cell(layer.op),
        *(number(each, "{:,}") for each in (layer.channels, layer.kept)),
        Cell(f"{share:.0%}", share, share=share),
        number(layer.group, "{}"),
    ]
    scored = sorted(((score, i) for i, score in enumerate(layer.scores) if score is not None), reverse=True)
    if not scored:
        return Row(cells, anchor=layer.name)
    run = -(-len(scored) // _MOST_POINTS)
    scores, channels = zip(*scored[::run], strict=True)
    colours = ["--first" if layer.mask[channel] else "--faint" for channel in channels]
    hover = {"hovertext": channels, "hovertemplate": "channel %{hovertext}: %{y:.3g}<extra></extra>"}
    trace = charts.bars(range(1, len(scored) + 1, run), scores, colours, **hover)
    drawn = charts.figure([trace], charts.counting("rank", len(scored)), {"title": "score", "tickformat": ".2~g"})
    caption = "Higher matters more. Grey channels were removed." + f" One in {run} is shown." * (run > 1)
    return Row(cells, Drawer(charts=[Chart("Scores of the channels", caption, drawn)]), layer.name)
