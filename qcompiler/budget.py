"""The options of the bit-width search: budgets, how sensitivity is judged, and the shapes that costs are counted at."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, model_validator

from qcompiler.documents import Document, MethodTable, Word, word
from qcompiler.errors import suggestion

_PREFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_BYTES = {f"{p}b": n for p, n in _PREFIXES.items()} | {"kib": 2**10, "mib": 2**20, "gib": 2**30, "": 1, "bytes": 1}
_COUNTS = {f"{prefix}{unit}": factor for prefix, factor in _PREFIXES.items() for unit in ("", "bops")}
_TIMES: dict[str, int | Fraction] = {"us": Fraction(1, 1000), "µs": Fraction(1, 1000), "ms": 1, "s": 1000}
_UNITS: dict[str, tuple[Mapping[str, int | Fraction], str]] = {
    **dict.fromkeys(("weights", "activations", "total"), (_BYTES, "3MB, 512KiB, 4bits or 50%")),
    "bops": (_COUNTS, "20G, 4bits or 40%"),
    "latency": (_TIMES, "2.5ms, 150% or float"),
}
# The tensors whose widths a budget bears on.
ROLES = {
    **dict.fromkeys(("weights", "latency"), ("weight",)),
    "activations": ("activation",),
    **dict.fromkeys(("total", "bops"), ("weight", "activation")),
}
_METHODS = ("hessian", "measured")


@dataclass(frozen=True)
class Amount:
    value: Fraction
    # absolute: bytes, bit operations or milliseconds. float: times the float model's latency
    unit: Literal["absolute", "bits", "percent", "float"]


def amount(key: str, given: object) -> Amount:
    units, examples = _UNITS[key]
    text = "" if isinstance(given, bool) else str(given).strip().lower().replace("_", "")
    if key == "latency" and text == "float":
        return Amount(Fraction(1), "float")
    found = re.fullmatch(r"((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)\s*(\D*)", text)
    if found is None or not (value := Fraction(found[1])):
        raise ValueError(f"should be an amount above zero, such as {examples}")
    if found[2] == "%":
        return Amount(value, "percent")
    if found[2] in ("bit", "bits") and key != "latency":
        return Amount(value, "bits")
    if found[2] not in units or (not found[2] and value <= 100):  # 4 or 0.5 hardly mean bytes
        raise ValueError(f"needs a unit, as in {examples}")
    return Amount(value * units[found[2]], "absolute")


def _checked(key: str) -> PlainValidator:
    return PlainValidator(lambda given: given if given is None or amount(key, given) else None)


class Budget(Document):
    """Hard limits on the result. Each is absolute, a mean width, or a share of the model with every width at 8 bits.

    A latency may also be "float": no slower than the float model.
    """

    weights: Annotated[str | float | None, _checked("weights")] = None
    activations: Annotated[str | float | None, _checked("activations")] = None
    total: Annotated[str | float | None, _checked("total")] = None
    bops: Annotated[str | float | None, _checked("bops")] = None
    latency: Annotated[str | float | None, _checked("latency")] = None

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, given: Any) -> Any:
        """`weights=4bits`, or a list of such, as on the command line."""
        if not isinstance(given, str | list | tuple):
            return given
        return pairs(given, ",", "KEY=VALUE, as in weights=4bits", word)

    @model_validator(mode="after")
    def _not_empty(self) -> Self:
        if not self.amounts:
            raise ValueError(f"limits nothing: give one of {', '.join(_UNITS)}")
        return self

    @property
    def amounts(self) -> dict[str, Amount]:
        return {key: amount(key, given) for key in _UNITS if (given := getattr(self, key)) is not None}

    @property
    def on_widths(self) -> dict[str, Amount]:
        """Those that are met by choosing widths."""
        return {key: each for key, each in self.amounts.items() if each.unit != "float"}


def pairs(given: Any, separator: str, form: str, spell: Callable[[str], str], bare: bool = False) -> dict[str, str]:
    texts = [given] if isinstance(given, str) else given
    table: dict[str, str] = {}
    for item in (item for text in texts for item in str(text).split(separator)):
        key, equals, value = item.rpartition("=")
        if not equals and not bare:
            raise ValueError(f"'{item}' should be {form}")
        if spell(key) in table:
            raise ValueError(f"'{spell(key) or item}' is given twice")
        table[spell(key)] = value
    return table


def _method(given: Any) -> Any:
    if not callable(given) and word(given) not in _METHODS:
        raise ValueError(f"should be {' or '.join(_METHODS)}, or a function.{suggestion(str(given), _METHODS)}")
    return word(given)


class Sensitivity(MethodTable):
    """How the search judges what a width costs in quality. A method alone stands for the table."""

    _READ_BY: ClassVar = {"distance": "measured", "weighting": "measured"}

    method: Annotated[Any, PlainValidator(_method)] = "hessian"
    distance: Annotated[Literal["auto", "mse", "cosine", "kl"], Word] = "auto"
    weighting: Annotated[Literal["last", "even", "depth", "hessian"], Word] = "last"
    samples: int | None = Field(default=None, ge=1)


def _shapes(given: Any) -> Any:
    """`image=1x3x224x224`, `tokens=128` for a symbolic dimension, or a shape alone for the only input."""
    if isinstance(given, list | tuple) and all(isinstance(item, int) for item in given):
        given = {"": given}
    elif isinstance(given, str | list | tuple):
        given = pairs(given, ";", "", str.strip, bare=True)
    if not isinstance(given, Mapping):
        return given
    return {
        key: re.split(r"\s*[x×,]\s*", str(item).lower().strip("()[], ")) if isinstance(item, str | int) else item
        for key, item in given.items()
    }


def _positive(shapes: dict[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    if any(size < 1 for shape in shapes.values() for size in shape):
        raise ValueError("every dimension should be 1 or more")
    return shapes


Shapes = Annotated[dict[str, tuple[int, ...]], BeforeValidator(_shapes), AfterValidator(_positive)]
