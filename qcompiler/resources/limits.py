"""Budgets as whole numbers, and holding a model to them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction

from qcompiler.budget import Amount, Budget
from qcompiler.resources.ledger import Ledger, Usage

_FIGURES = {"weights": "weight_bytes", "activations": "activation_bytes", "total": "total_bytes", "bops": "bops"}


@dataclass(frozen=True)
class Limit:
    """One budget, and what a model uses of it."""

    key: str
    asked: str  # as the user wrote it
    unit: str  # bytes, bits (a mean over the weights), BOPS or ms
    limit: float
    used: float | None = None

    def of(self, usage: Usage) -> float:
        return usage.mean_weight_bits if self.unit == "bits" else float(getattr(usage, _FIGURES[self.key]))

    def text(self, value: float) -> str:
        return f"{value:,.0f} {self.unit}" if self.unit in ("bytes", "BOPS") else f"{value:.4g} {self.unit}"


def limits(budget: Budget, ledger: Ledger) -> list[Limit]:
    """All but a latency, which is not counted but measured."""
    whole = ledger.count(ledger.uniform(8))
    amounts = {key: amount for key, amount in budget.amounts.items() if key in _FIGURES}
    return [_limit(key, str(getattr(budget, key)), amount, whole) for key, amount in amounts.items()]


def _limit(key: str, asked: str, amount: Amount, whole: Usage) -> Limit:
    if key == "weights" and amount.unit == "bits":
        return Limit(key, asked, "bits", float(amount.value))
    share = amount.value / 100 if amount.unit == "percent" else (amount.value / 8) ** (2 if key == "bops" else 1)
    value: Fraction = amount.value if amount.unit == "absolute" else share * getattr(whole, _FIGURES[key])
    return Limit(key, asked, "BOPS" if key == "bops" else "bytes", math.floor(value))
