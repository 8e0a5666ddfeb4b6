"""What `inspect` finds, and its table."""

from __future__ import annotations

from collections.abc import Callable

from qcompiler.ir.plan import Timeline
from qcompiler.report.records import Record
from qcompiler.report.tables import count, size, table
from qcompiler.resources.ledger import LayerUsage, Usage


class Reach(Record):
    """One end of what the target can make of a model."""

    total: Usage
    layers: tuple[LayerUsage, ...]


class Inspection(Record):
    """What a model takes in one run, as it is and as its target could have it."""

    format_version: int = 1
    target: str
    quantized: bool
    parameters: int
    total: Usage
    layers: tuple[LayerUsage, ...]
    scale_bytes: int  # these three are in no budget
    bias_bytes: int
    other_constant_bytes: int
    schedule: Timeline
    least: Reach  # at the narrowest widths
    eight_bit: Reach  # which a budget in percent refers to
    most: Reach
    notes: tuple[str, ...]

    def __str__(self) -> str:
        shapes = ", ".join(f"'{name}' {'×'.join(map(str, shape))}" for name, shape in self.schedule.shapes.items())
        what = "quantized" if self.quantized else "float"
        apart = f"scales {size(self.scale_bytes)}, biases {size(self.bias_bytes)}"
        parts = [
            f"A {what} model of {count(self.parameters)} weights, counted for target '{self.target}' at {shapes}.",
            self._layers(),
            self._totals(),
            f"Apart from these: {apart}, other constants {size(self.other_constant_bytes)}.",
        ]
        return "\n\n".join(filter(None, parts)) + "".join(f"\nNote: {note}" for note in self.notes)

    def _layers(self) -> str:
        least, most = ({layer.name: size(layer.weight_bytes) for layer in r.layers} for r in (self.least, self.most))
        rows = [
            [
                layer.name,
                layer.op,
                f"{layer.weight_bits or '-'}/{layer.input_bits}",
                size(layer.weight_bytes),
                f"{least[layer.name]} to {most[layer.name]}" if layer.parameters and layer.name in least else "",
                size(layer.activation_bytes),
                count(layer.macs),
                count(layer.bops),
            ]
            for layer in self.layers
        ]
        heads = ["Layer", "Op", "Bits w/a", "Weights", "Target's range", "Live", "MACs", "BOPS"]
        return table(heads, rows, left=2) if rows else ""

    def _totals(self) -> str:
        columns = (self.total, self.least.total, self.eight_bit.total, self.most.total)
        rows = [[label, *map(show, columns)] for label, show in _TOTALS.items()]
        return table(["", "This model", "Least", "8-bit", "Most"], rows)

    def __repr__(self) -> str:
        return str(self)


_TOTALS: dict[str, Callable[[Usage], str]] = {
    "weights": lambda usage: size(usage.weight_bytes),
    "mean bits": lambda usage: f"{usage.mean_weight_bits:.2f}",
    "activations": lambda usage: size(usage.activation_bytes),
    "total": lambda usage: size(usage.total_bytes),
    "MACs": lambda usage: count(usage.macs),
    "bops": lambda usage: count(usage.bops),
}
