"""What a page is made of. Every string here is plain text, which the template and the script escape."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from qcompiler.measure.verdict import Level, Verdict
from qcompiler.report.advice import Advice

Tone = Literal["", "good", "warn", "bad"]
Facts = Sequence[tuple[str, str]]

TONES: dict[Level, Tone] = {"good": "good", "check it": "warn", "poor": "bad"}


@dataclass(frozen=True)
class Card:
    """One figure of the verdict."""

    label: str
    value: str
    lines: Sequence[str] = ()
    tone: Tone = ""
    share: float | None = None  # drawn as a bar


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    figure: dict[str, Any]  # Plotly's `data` and `layout`


@dataclass(frozen=True)
class Snippet:
    """Text to paste, and where."""

    label: str
    text: str


@dataclass(frozen=True)
class Drawer:
    """What a row shows when it is opened."""

    facts: Facts = ()
    entries: Facts = ()  # a name, and what is said of it
    charts: Sequence[Chart] = ()
    advice: Sequence[Advice] = ()  # comes first


@dataclass(frozen=True)
class Cell:
    text: str
    key: float | None = None  # to sort by, in a column of numbers
    under: str = ""  # a second, smaller line
    share: float | None = None  # drawn as a bar
    tone: Tone = ""


@dataclass(frozen=True)
class Column:
    head: str
    numeric: bool = False
    hint: str = ""
    rising: bool = False  # its least numbers matter most, and so come first when it is sorted


@dataclass(frozen=True)
class Row:
    cells: Sequence[Cell]
    drawer: Drawer | None = None
    anchor: str = ""  # the name by which charts and findings lead here
    words: str = ""  # that the filter finds, besides the cells'


@dataclass(frozen=True)
class Table:
    columns: Sequence[Column]
    rows: Sequence[Row]
    filter: str = ""  # the prompt of its filter, if it has one


@dataclass(frozen=True)
class Section:
    title: str
    intro: str = ""
    charts: Sequence[Chart] = ()
    table: Table | None = None
    facts: Facts = ()
    snippets: Sequence[Snippet] = ()

    @property
    def anchor(self) -> str:
        return self.title.lower()

    def __bool__(self) -> bool:
        return bool(self.charts or self.facts or self.snippets or (self.table and self.table.rows))


@dataclass(frozen=True)
class Page:
    command: str
    subject: str  # the model, where its name is known
    verdict: Verdict | None  # None in a report that was stored before there were any
    step: Advice | None  # the verdict's reason, and what to do next
    warnings: Sequence[Advice]
    method: str  # how the figures were measured
    cards: Sequence[Card | None]
    sections: Sequence[Section]
    notes: Sequence[str] = ()
    findings: Sequence[tuple[float, Advice]] = ()  # the causes of error, with their shares


def table(columns: Sequence[Column], rows: Sequence[Row], filter: str = "") -> Table:
    """Without the columns that no row fills."""
    kept = [index for index in range(len(columns)) if any(row.cells[index].text for row in rows)]
    slim = [Row([row.cells[index] for index in kept], row.drawer, row.anchor, row.words) for row in rows]
    return Table([columns[index] for index in kept], slim, filter)


def anchor(name: str) -> str:
    """The id of the row with that name."""
    return "row-" + hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:12]


def number(value: float | None, form: str, tone: Tone = "") -> Cell:
    return Cell("") if value is None else Cell(form.format(value), value, tone=tone)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
