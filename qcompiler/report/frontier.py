"""What `sweep` finds: size against quality."""

from __future__ import annotations

from typing import Literal

from qcompiler.ir.plan import Bits
from qcompiler.measure.verdict import Verdict
from qcompiler.report.records import Paged, Record
from qcompiler.report.run import Run
from qcompiler.report.tables import count, filled_table, labelled, size
from qcompiler.resources.ledger import Usage

_HEADS = ["Budget", "Mean bits", "Weights", "Activations", "BOPS", "File", "SQNR dB", "Agreement", "Score", "Model"]


class Point(Record):
    """One verified model."""

    budget: str  # as `--budget` takes it
    usage: Usage
    size_bytes: int
    sqnr_db: float | None
    agreement: float | None
    score: float | None  # top-1 in percent, where the data has labels
    widths: dict[str, Bits]
    on_frontier: bool = True  # no other point is as small and closer to float
    file: str | None = None
    verdict: Verdict | None = None


class Sweep(Paged):
    """Models from the smallest to the largest."""

    kind: Literal["sweep"] = "sweep"
    target: str
    samples: int  # that quality was measured on
    held_out: bool = False  # whether they were kept from all fitting
    float_size_bytes: int
    float_score: float | None
    points: tuple[Point, ...]
    run: Run | None = None

    def __str__(self) -> str:
        lines = [
            filled_table(_HEADS, [_cells(point) for point in self.points]),
            "",
            f"For target '{self.target}', against the float model ({size(self.float_size_bytes)}) on {self.samples} "
            f"{'held-out' if self.held_out else 'calibration'} samples.",
        ]
        if not all(point.on_frontier for point in self.points):
            lines.append("* A smaller model is as good.")
        return "\n".join([*lines, labelled([*self._verdict(), *self._remarks()])])

    def __repr__(self) -> str:
        return str(self)


def _cells(point: Point) -> list[str]:
    usage = point.usage
    return [
        point.budget + ("" if point.on_frontier else " *"),
        f"{usage.mean_weight_bits:.2f}",
        size(usage.weight_bytes),
        size(usage.activation_bytes),
        count(usage.bops),
        size(point.size_bytes),
        *("" if each is None else f"{each:.1f}" for each in (point.sqnr_db, point.agreement, point.score)),
        point.file or "",
    ]
