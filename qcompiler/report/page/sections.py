"""The cards and sections that several kinds of page have."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence

import tomlkit

from qcompiler.log import Event
from qcompiler.measure.tally import OutputQuality
from qcompiler.measure.verdict import Verdict
from qcompiler.report.advice import Advice, runnable
from qcompiler.report.comparison import Comparison
from qcompiler.report.page import charts
from qcompiler.report.page.parts import Card, Cell, Column, Drawer, Row, Section, Snippet, number, plural, table
from qcompiler.report.records import Paged
from qcompiler.report.run import CONFIG_FILE, Run
from qcompiler.report.tables import milliseconds, size

_MOST_FINDINGS = 3  # in the verdict; the table of layers has all
_MOST_OUTPUTS = 2  # likewise
_MOST_EVENTS = 300  # of one pass


def opening(
    command: str, record: Paged, run: Run | None, advice: Sequence[Advice]
) -> tuple[str, str, Verdict | None, Advice | None, list[Advice]]:
    """The first fields of a `Page`. The verdict is the record's, and is not said again among the warnings."""
    verdict, step = record.verdict, None
    if verdict is not None:
        paste = next((each.paste for each in advice if each.problem == str(verdict)), verdict.paste)
        step = runnable(Advice("", verdict.step, paste), run)
    warnings = [runnable(each, run) for each in advice if each.problem != str(verdict)]
    return command, " → ".join(filter(None, (run.model, run.output))) if run else "", verdict, step, warnings


def quality_cards(outputs: Sequence[OutputQuality], where: str = "") -> list[Card]:
    """The headline figures of the worst outputs, word for word as the verdict and the summary give them."""
    cards = []
    for output in sorted(outputs, key=lambda output: output.worst_channels_db or 0)[:_MOST_OUTPUTS]:
        first, *others = output.figures
        name, worst = f"'{output.name}'{where}", output.worst_channels_db
        if first.startswith("SQNR") and any("worst channels" in each for each in others):  # which the verdict goes by
            cards.append(Card("Worst channels", f"{worst:.1f} dB", [name, f"{first} over all channels"]))
        else:
            measure, _, figure = first.partition(" ")
            value, _, span = figure.removesuffix(")").partition(" (")
            cards.append(Card(measure, value, [name + f", likely {span}" * bool(span), *others]))
    return cards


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


def findings(comparison: Comparison | None, run: Run | None) -> list[tuple[float, Advice]]:
    if comparison is None:
        return []
    return [
        (
            each.share,
            runnable(Advice(each.text, f"{comparison.gain(index)} {each.remedy}".strip(), each.paste, each.layer), run),
        )
        for index, each in enumerate(comparison.findings[:_MOST_FINDINGS])
    ]


def outputs_section(outputs: Sequence[OutputQuality]) -> Section:
    """Of one output, the verdict says all."""
    columns = [Column("Output"), Column("Figures")]
    rows = [Row([Cell(each.name), Cell(", ".join(each.figures))]) for each in outputs]
    return Section("Outputs", table=table(columns, rows if len(rows) > 1 else []))


def error_section(comparison: Comparison | None) -> Section:
    if comparison is None or not comparison.layers:
        return Section("Error")
    validation = comparison.validation.layers if comparison.validation else ()
    return Section("Error", charts=[charts.depth(comparison.layers, validation, comparison.findings)])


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
