"""The cards and sections that several kinds of page have."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence

import tomlkit

from qcompiler.log import Event
from qcompiler.measure.errors import BEST_DB
from qcompiler.measure.tally import OutputQuality
from qcompiler.report.advice import Advice
from qcompiler.report.comparison import Comparison
from qcompiler.report.page import charts, layers
from qcompiler.report.page.parts import Card, Cell, Column, Drawer, Row, Section, Snippet, Tone, number, plural, table
from qcompiler.report.run import CONFIG_FILE, Run
from qcompiler.report.tables import milliseconds, size

_MOST_FINDINGS = 3  # in the verdict; the table of layers has all
_MOST_EVENTS = 300  # of one pass


def _least(values: Sequence[float | None]) -> float | None:
    return min((each for each in values if each is not None), default=None)


def worst_db(outputs: Sequence[OutputQuality]) -> float | None:
    return _least([each.worst_channels_db for each in outputs])


def closeness(outputs: Sequence[OutputQuality]) -> str:
    """For a headline."""
    agreement, level = _least([each.agreement for each in outputs]), worst_db(outputs)
    if agreement is not None:
        return f"{agreement:.1f}% of predictions unchanged"
    return "outputs unchanged" if level is None or level >= BEST_DB else f"an SQNR of {level:.1f} dB"


def quality_card(outputs: Sequence[OutputQuality], tone: Tone = "") -> Card | None:
    whole, worst = _least([each.sqnr_db for each in outputs]), worst_db(outputs)
    agreement = _least([each.agreement for each in outputs])
    which = f" of the worst of {len(outputs)} outputs" if len(outputs) > 1 else " of the output"
    if whole is None:
        return None if agreement is None else Card("Quality", f"{agreement:.1f}%", [f"Agreement{which}"], tone)
    lines = [f"SQNR{which}"]
    lines += [f"{worst:.1f} dB in the worst channels"] if worst is not None and worst < whole - 1 else []
    lines += [] if agreement is None else [f"{agreement:.1f}% agreement"]
    return Card("Quality", "Exact" if whole >= BEST_DB else f"{whole:.1f} dB", lines, tone)


def score_card(score: float | None, before: float | None, label: str = "Score") -> Card | None:
    if score is None or before is None:
        return None
    return Card(label, f"{score:.4g}", ["as before" if score == before else f"{score - before:+.3g} from {before:.4g}"])


def size_card(after: int, before: int, *more: str) -> Card:
    share = after / max(before, 1)
    return Card("Size", size(after), [f"{share:.0%} of {size(before)}", *more], share=share)


def latency_card(after: float | None, before: float | None) -> Card:
    if not after or not before:
        return Card("Latency", "Not measured")
    lines = [f"from {milliseconds(before)}", f"{before / after:.2f}× the speed", "1 sample, this CPU"]
    return Card("Latency", milliseconds(after), lines, share=after / before)


def budget_card(key: str, asked: str, used: float, limit: float, text: str) -> Card:
    holds = used <= limit
    verdict, share = "Holds" if holds else "Missed", used / limit if limit else None
    return Card(f"Budget: {key}", verdict, [f"{key}={asked}", text], "good" if holds else "bad", share)


def findings(comparison: Comparison | None) -> list[tuple[float, Advice]]:
    found: list[tuple[float, Advice]] = []
    for each in comparison.findings[:_MOST_FINDINGS] if comparison else ():
        gain = ""
        if each.without_db is not None:
            gain = f"Without it{' and those before' * bool(found)}, the model has {each.without_db:.1f} dB. "
        found.append((each.share, Advice(each.text, gain + each.remedy, each.paste, each.layer)))
    return found


def outputs_section(outputs: Sequence[OutputQuality]) -> Section:
    """Of one output, the verdict says all."""
    columns = [Column("Output"), *(Column(head, True) for head in ("SQNR dB", "Worst channels dB", "Agreement"))]
    rows = [
        Row(
            [
                Cell(each.name),
                *map(layers.decibels, (each.sqnr_db, each.worst_channels_db)),
                number(each.agreement, "{:.1f}%"),
            ]
        )
        for each in outputs
    ]
    return Section("Outputs", table=table(columns, rows if len(rows) > 1 else []))


def error_section(comparison: Comparison | None) -> Section:
    if comparison is None or not comparison.layers:
        return Section("Error")
    validation = comparison.validation.layers if comparison.validation else ()
    return Section("Error", charts=[charts.depth(comparison.layers, validation)])


def passes_section(title: str, seconds: Mapping[str, float], events: Sequence[Event] = ()) -> Section:
    by_stage: dict[str, list[Event]] = defaultdict(list, {stage: [] for stage in seconds})
    for event in events:
        by_stage[event.stage].append(event)
    rows, total = [], sum(seconds.values())
    for stage, own in by_stage.items():
        counts = [sum(event.kind == kind for event in own) or None for kind in ("changed", "declined")]
        entries = [(event.subject, f"{event.kind}: {event.text}") for event in own[:_MOST_EVENTS]]
        entries += [("", f"report.json has {len(own) - _MOST_EVENTS:,} more")] * (len(own) > _MOST_EVENTS)
        spent = seconds.get(stage, 0.0)
        cells = [Cell(stage), *(number(each, "{:,}") for each in counts)]
        cells.append(Cell(f"{spent:.2f} s", spent, share=spent / total if total else None))
        rows.append(Row(cells, Drawer(entries=entries) if entries else None))
    columns = [Column("Name"), Column("Changed", True), Column("Declined", True), Column("Time", True)]
    intro = f"{plural(len(rows), 'step')} in {total:.1f} s." + " Open one to see what it did." * bool(events)
    return Section(title, intro, table=table(columns, rows))


def run_section(run: Run | None) -> Section:
    if run is None:
        return Section("Settings")
    snippets = [Snippet("Command", shlex.join(run.command))]
    if CONFIG_FILE in run.command:
        snippets.append(Snippet(CONFIG_FILE, tomlkit.dumps(run.settings).strip()))
    intro = "What repeats this run."
    if not run.model:
        intro += " It was called from Python: words in capitals stand for objects."
    if run.left_out:
        intro += f" Only Python can give these, which are left out: {', '.join(run.left_out)}."
    return Section("Settings", intro, snippets=snippets, facts=[*run.versions.items(), ("machine", run.machine)])


def subject(run: Run | None) -> str:
    return "" if run is None else " → ".join(filter(None, (run.model, run.output)))
