"""The pages of `quantize`, `finetune` and `compare`."""

from __future__ import annotations

from collections.abc import Sequence

from qcompiler.ir.plan import Timeline
from qcompiler.measure.tally import OutputQuality
from qcompiler.report.advice import Situation, advised
from qcompiler.report.comparison import Comparison, Measurement
from qcompiler.report.details import DetailedReport, DetailedTraining, Details
from qcompiler.report.page import charts, layers, sections
from qcompiler.report.page.parts import Card, Cell, Column, Page, Row, Section, number, plural, table
from qcompiler.report.tables import size

_BRIEF = "Give report= to measure each layer's error too."


def of_quantization(report: DetailedReport) -> Page:
    stored = [f"{size(report.weight_bytes)} of weights"] if report.weight_bytes else []
    stored += [f"{report.usage.mean_weight_bits:.3g} bits a weight"] if report.usage and stored else []
    cards = [
        *sections.quality_cards(report.outputs),
        sections.score_card(report.score, report.float_score),
        sections.size_card(report.size_bytes, report.float_size_bytes, *stored),
        sections.latency_card(report.latency_ms, report.float_latency_ms),
        *(
            sections.budget_card(b.key, b.asked, b.used or 0, b.limit, f"{b.text(b.used or 0)} of {b.text(b.limit)}")
            for b in report.budgets
        ),
        _conformance(report),
    ]
    own = layers.joined(report.comparison, report.layer_usage, report.layers, report.scopes)
    budget = next((each.limit for each in report.budgets if each.key == "activations"), None)
    repairs = [f"'{each.tensor}' caused {each.share:.0%} of the error: {each.remedy}." for each in report.repairs]
    violations = [
        Row([Cell(each.node or "(model)", under=each.message), Cell(each.rule)]) for each in report.violations
    ]
    samples = plural(report.samples, "held-out sample" if report.held_out else "calibration sample")
    now = Situation(None, report.target, has_labels=report.score is not None)
    return Page(
        *sections.opening("quantize", report, report.run, report.advice or advised(report, now)),
        f"Checked in {report.session} against the float model, on {samples}.",
        cards,
        [
            Section("Violations", table=table([Column("Node"), Column("Rule")], violations)),
            sections.outputs_section(report.outputs),
            *_deployment(report),
            *_anatomy(report, own, report.schedule, budget),
            Section("Refinement", charts=charts.training(report.curves)),
            sections.passes_section("Passes", report.seconds, report.events),
            sections.run_section(report.run),
        ],
        [*repairs, *report.notes, *_gaps(report), *[_BRIEF] * (report.run is None)],
        sections.findings(report.comparison, report.run),
    )


def _conformance(report: DetailedReport) -> Card:
    lines = [f"{report.target}, opset {report.opset}"]
    if report.layers and all(layer.integer_kernel is not None for layer in report.layers):
        total = len(report.layers)
        lines.append(f"{total - len(report.float_layers)} of {total} layers on integer kernels")
    if report.violations:
        return Card("Conformance", plural(len(report.violations), "violation"), lines, "bad")
    return Card("Conformance", "Conforms", lines, "good")


def _deployment(report: DetailedReport) -> list[Section]:
    if (found := report.deployment) is None:
        return []
    facts = [*(("Quality", text) for text in found._figures()), *found._kernels(), *found._interface()]
    rows = [Row([Cell(label), Cell(text)]) for label, text in facts]
    intro = f"Run on {found.runtime}, with {plural(found.samples, 'sample')}."
    return [Section("Runtime", intro, table=table([Column("Of"), Column("Found")], rows))]


def _gaps(details: Details) -> list[str]:
    found = details.comparison
    return [*details.unmeasured, *(() if found is None else (*found.warnings, *found.notes))]


def _anatomy(
    details: Details, own: Sequence[layers.Layer], schedule: Timeline | None, budget: float | None = None
) -> list[Section]:
    memory = [charts.memory(schedule, budget)] if schedule and schedule.cuts else []
    return [
        sections.error_section(details.comparison),
        layers.section(own, details.comparison, details.run),
        Section("Cost", charts=[*layers.cost_charts(own), *memory]),
    ]


def of_training(report: DetailedTraining) -> Page:
    before, after = report.before, report.after
    cards = [
        Card(label, f"{new:.1f}%", [f"{new - old:+.1f} from {old:.1f}%"])
        for label, old, new in (("Top-1", before.top1, after.top1), ("Agreement", before.agreement, after.agreement))
        if old is not None and new is not None
    ]
    cards.append(Card("Loss", f"{after.loss:.4g}", [f"from {before.loss:.4g}"]))
    work = [f"{report.epochs:.3g} epochs of {report.training_samples:,} samples", f"in {report.seconds:.0f} s"]
    cards.append(Card("Training", plural(report.steps, "step"), work))
    cards += [] if report.size_bytes is None else [Card("Size", size(report.size_bytes))]
    notes = [f"Images were changed at random: {', '.join(report.augmentation)}."] * bool(report.augmentation)
    notes += [f"It ran on {report.processes} processes."] * (report.processes > 1)
    notes += [f"It resumed at step {report.resumed_at}."] * (report.resumed_at > 0)
    own = layers.joined(report.comparison, report.layer_usage, scopes=report.scopes)
    advice = report.advice or advised(report, Situation(seconds=report.seconds))
    return Page(
        *sections.opening("finetune", report, report.run, advice),
        f"It learned from {' and '.join(f'the {each}' for each in report.learned_from)}, and was checked in ONNX "
        f"Runtime on {plural(report.validation_samples, 'held-out sample')}.",
        cards,
        [
            Section("Training", charts=charts.training(report.curves, report.kept_step)),
            *_anatomy(report, own, report.schedule),
            sections.run_section(report.run),
        ],
        [*notes, *_gaps(report)],
    )


def of_comparison(found: Comparison) -> Page:
    own, samples, cards = layers.joined(found), plural(found.samples, "sample"), list[Card | None]()
    if (other := found.validation) is not None:  # which the verdict is from
        cards += sections.quality_cards(_qualities(other), ", on validation data")
        cards.append(sections.score_card(other.score, other.float_score, "Validation top-1"))
        cards.append(sections.score_card(found.score, found.float_score, "Calibration top-1"))
        samples += f", and {other.samples:,} for validation"
    else:
        cards += sections.quality_cards(_qualities(found))
        cards.append(sections.score_card(found.score, found.float_score, "Top-1"))
    now = Situation(found.run, found.target, has_labels=found.score is not None)
    cards.append(sections.size_card(found.size_bytes, found.float_size_bytes))
    return Page(
        *sections.opening("compare", found, found.run, advised(found, now)),
        f"Run in {found.session} against the float model, on {samples}.",
        cards,
        [
            sections.error_section(found),
            layers.section(own, found, found.run),
            _outputs(found),
            Section("Cost", charts=layers.cost_charts(own)),
            sections.run_section(found.run),
        ],
        found.notes,
        sections.findings(found, found.run),
    )


def _qualities(found: Measurement) -> list[OutputQuality]:
    return [
        each.quality or OutputQuality(each.name, each.similarity.sqnr_db if each.similarity else None, *figures)
        for each in found.outputs
        for figures in [(each.worst_channels_db, each.agreement)]
    ]


def _outputs(found: Comparison) -> Section:
    sets = [("", found)] if found.validation is None else [("calibration", found), ("validation", found.validation)]
    custom = list(dict.fromkeys(key for each in found.outputs if each.similarity for key in each.similarity.custom))
    rows = []
    for name, output in ((name, output) for name, measured in sets for output in measured.outputs):
        figures = {} if output.similarity is None else vars(output.similarity)
        cells = [
            Cell(output.name),
            Cell(name),
            *map(layers.decibels, (figures.get("sqnr_db"), output.worst_channels_db)),
        ]
        cells += [number(figures.get("cosine"), "{:.5f}"), *(number(figures.get(k), "{:.3g}") for k in _ERRORS)]
        cells += [number(figures.get("custom", {}).get(key), "{:.4g}") for key in custom]
        rows.append(Row([*cells, number(output.agreement, "{:.1f}%")]))
    heads = ["SQNR dB", "Worst channels dB", "Cosine", *map(str.upper, _ERRORS), *custom, "Agreement"]
    columns = [Column("Output"), Column("Data"), *(Column(head, True) for head in heads)]
    return Section("Outputs", table=table(columns, rows))


_ERRORS = ("mse", "mae", "kl")
