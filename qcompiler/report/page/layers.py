"""The table of layers and its charts, from whichever records know something of each."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from qcompiler.measure.errors import BEST_DB
from qcompiler.report.advice import Advice, runnable
from qcompiler.report.comparison import ActivationQuantizer, Comparison, Finding, LayerComparison
from qcompiler.report.page import charts
from qcompiler.report.page.parts import Cell, Chart, Column, Drawer, Row, Section, Tone, number, table
from qcompiler.report.run import Run
from qcompiler.report.schema import LayerReport
from qcompiler.report.tables import count, size
from qcompiler.resources.ledger import LayerUsage

_CULPRIT = 0.15  # a layer with this share of the output error stands out


@dataclass
class Layer:
    name: str
    op: str
    scope: str = ""
    error: LayerComparison | None = None
    validation: LayerComparison | None = None
    usage: LayerUsage | None = None
    kernel: LayerReport | None = None
    input: ActivationQuantizer | None = None

    @property
    def shown(self) -> str:
        return self.scope or self.name

    @property
    def weight_bits(self) -> int | None:
        if self.error is not None and self.error.weights is not None:
            return self.error.weights.bits
        return None if self.usage is None else self.usage.weight_bits

    @property
    def output_bits(self) -> int | None:
        return None if self.error is None or self.error.activation is None else self.error.activation.bits


def joined(
    comparison: Comparison | None,
    usage: Sequence[LayerUsage] = (),
    kernels: Sequence[LayerReport] = (),
    scopes: Mapping[str, str] | None = None,
) -> list[Layer]:
    """In the order of running. A layer that only some records have goes after the one that precedes it there."""
    other = {each.tensor: each for each in comparison.validation.layers} if comparison and comparison.validation else {}
    compared = comparison.layers if comparison else ()
    layers = [Layer(each.name, each.op, each.scope, each, other.get(each.tensor)) for each in compared]
    quantizers = {each.tensor: each.activation for each in compared}
    for layer, each in zip(layers, compared, strict=True):
        layer.input = quantizers.get(each.input or "")
    places = {layer.name: (index, layer) for index, layer in reversed(list(enumerate(layers)))}
    order = [(index, layer) for index, layer in enumerate(layers)]
    for key, records in (("usage", usage), ("kernel", kernels)):
        last = -1
        for record in records:
            if record.name not in places:
                places[record.name] = last, Layer(record.name, record.op, (scopes or {}).get(record.name, ""))
                order.append(places[record.name])
            last, layer = places[record.name]
            setattr(layer, key, record)
    return [layer for _, layer in sorted(order, key=lambda pair: pair[0])]


def cost_charts(layers: Sequence[Layer]) -> list[Chart]:
    steps, names = range(1, len(layers) + 1), [layer.name for layer in layers]
    shown, x, found = [layer.shown for layer in layers], charts.counting("layer", len(layers)), []
    weights = [layer.weight_bits for layer in layers]
    if any(layer.usage for layer in layers):
        side, activations = "input", [layer.usage.input_bits if layer.usage else None for layer in layers]
    else:
        side, activations = "output", [layer.output_bits for layer in layers]
    if widths := sorted({bits for bits in (*weights, *activations) if bits and bits < 32}):
        weights, activations = ([b if b in widths else None for b in own] for own in (weights, activations))
        hover = charts.naming(names, shown, "%{fullData.name}: %{y} bits")
        traces = [
            charts.bars(steps, weights, "--first", name="weights", **hover),
            charts.line(steps, activations, "--second", "markers", name=side, **hover),
        ]
        y = {"title": "bits", "tickvals": [0, *widths], "range": [0, 1.1 * widths[-1]]}
        found.append(Chart("Widths", "What is in float has no mark.", charts.figure(traces, x, y)))
    sizes = [layer.usage.weight_bytes if layer.usage else 0 for layer in layers]
    if any(sizes):
        hover = charts.naming(names, shown, "%{y:.3s}B")
        traces = [charts.bars(steps, [each or None for each in sizes], "--third", **hover)]
        caption = f"{size(sum(sizes))} in all, as the target stores them."
        found.append(Chart("Bytes of weights", caption, charts.figure(traces, x, charts.BYTES)))
    return found


def section(layers: Sequence[Layer], comparison: Comparison | None, run: Run | None) -> Section:
    findings = comparison.findings if comparison else ()
    custom = list(dict.fromkeys(key for layer in layers if layer.error for key in layer.error.similarity.custom))
    columns = [
        Column("Layer"),
        Column("#", True, "Its place in the order of running, and in the charts"),
        Column("Op"),
        Column("Share of error", True, "Of the error at the model's outputs, where it is among the findings"),
        Column("Own dB", True, "The SQNR if there were only the error that its own quantizers add", rising=True),
        Column("SQNR dB", True, "Of its output against the float model's", rising=True),
        Column("Validation dB", True, rising=True),
        Column("Clipped", True, "The share of its output that lies outside the chosen range"),
        *(Column(key, True) for key in custom),
        Column("Weight bits", True),
        Column("Output bits", True),
        Column("Weights", True),
        Column("Kernel", hint="How the runtime runs it"),
    ]
    rows, seen = [], set[str]()
    for place, layer in enumerate(layers, 1):
        own = [each for each in findings if each.layer == layer.name and layer.name not in seen]
        cells = _cells(layer, place, sum(each.share for each in own) if own else None, custom)
        drawer = _drawer(layer, [runnable(Advice(each.text, each.remedy, each.paste), run) for each in own])
        words = " ".join(_names(layer.error, own)) if layer.error else ""
        rows.append(Row(cells, drawer, "" if layer.name in seen else layer.name, words))
        seen.add(layer.name)
    intro = "Click a heading to sort, and a row to open it."
    if comparison is not None:
        intro += f" Errors are measured on {comparison.layer_samples:,} samples."
    return Section("Layers", intro, table=table(columns, rows, "Filter by layer, op or tensor"))


def _names(layer: LayerComparison, findings: Sequence[Finding]) -> Iterable[str]:
    names = [layer.tensor, layer.float_tensor, layer.input, *layer.names]
    names += [layer.weights.tensor] if layer.weights else []
    names += [name for each in findings for name in (each.tensor, each.float_tensor)]
    return dict.fromkeys(filter(None, names))


def decibels(value: float | None) -> Cell:
    return Cell("exact", value) if value is not None and value >= BEST_DB else number(value, "{:.1f}")


def _bits(bits: int | None) -> Cell:
    return Cell("float", 32) if bits == 32 else number(bits, "{}")


def _cells(layer: Layer, place: int, share: float | None, custom: Sequence[str]) -> list[Cell]:
    error, usage, kernel = layer.error, layer.usage, layer.kernel and layer.kernel.integer_kernel
    clipped = error.activation.clipped if error and error.activation else None
    tone: Tone = "warn" if share is not None and share >= _CULPRIT else ""
    return [
        Cell(layer.shown, under=layer.name if layer.name != layer.shown else ""),
        number(place, "{}"),
        Cell(layer.op),
        Cell("") if share is None else Cell(f"{share:.0%}", share, share=share, tone=tone),
        decibels(error.own_db if error else None),
        decibels(error.similarity.sqnr_db if error else None),
        decibels(layer.validation.similarity.sqnr_db if layer.validation else None),
        Cell("") if clipped is None else Cell(charts.percent(clipped), clipped),
        *(number(error.similarity.custom.get(key) if error else None, "{:.4g}") for key in custom),
        _bits(layer.weight_bits),
        _bits(layer.output_bits),
        Cell(size(usage.weight_bytes), usage.weight_bytes) if usage and usage.weight_bytes else Cell(""),
        Cell("" if kernel is None else "integer" if kernel else "float"),
    ]


def _drawer(layer: Layer, advice: Sequence[Advice]) -> Drawer:
    facts, drawn = {"Node": layer.name}, list[Chart | None]()
    if (kernel := layer.kernel) is not None:
        facts |= {"Input": kernel.input or "float", "Weights": kernel.weights or ""}
        facts["Runs in float because"] = kernel.reason or ""
    if (error := layer.error) is not None:
        if (output := error.activation) is not None:
            drawn.append(charts.histogram(output, "output"))
            facts["Output"] = output.format
        elif layer.input is not None:  # as of a transformer's MatMuls, which write floats
            drawn.append(charts.histogram(layer.input, "input"))
        if (weights := error.weights) is not None:
            drawn.append(charts.scales(weights.scales))
            facts |= {"Weights": weights.format, "SQNR of the weights": _in_decibels(weights.sqnr_db)}
            facts["Scale of the weights"] = f"{weights.scales[0]:.4g}" if len(weights.scales) == 1 else ""
            facts["Weights clipped"] = "" if weights.clipped is None else charts.percent(weights.clipped)
        alike = error.similarity
        facts["Output tensor"] = error.tensor
        twin = error.float_tensor or "none: it is held against this file without its quantizers"
        facts["In the float model"] = twin + ", with its channels rescaled" * error.rescaled
        facts |= {"Inherited error": _in_decibels(error.inherited_db), "Cosine": f"{alike.cosine:.6f}"}
        facts |= {"MSE": f"{alike.mse:.3g}", "MAE": f"{alike.mae:.3g}"}
        facts["KL"] = "" if alike.kl is None else f"{alike.kl:.3g}"
    if (usage := layer.usage) is not None:
        facts |= {"MACs": count(usage.macs), "Live memory": size(usage.activation_bytes)}
    filled = [(label, text) for label, text in facts.items() if text]
    return Drawer(filled, charts=[chart for chart in drawn if chart], advice=advice)


def _in_decibels(value: float | None) -> str:
    return "" if value is None else "no error" if value >= BEST_DB else f"{value:.1f} dB"
