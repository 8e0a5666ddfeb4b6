"""Plain text: columns, labelled lines and figures with units."""

from __future__ import annotations

from collections.abc import Iterable

from qcompiler.errors import printable


def table(heads: list[str], rows: list[list[str]], left: int = 1) -> str:
    """The first `left` columns are set to the left, and the rest to the right."""
    cells = [list(map(printable, row)) for row in (heads, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ([f"{cell:{'<' if i < left else '>'}{widths[i]}}" for i, cell in enumerate(row)] for row in cells)
    return "\n".join("  ".join(line).rstrip() for line in lines)


def filled_table(heads: list[str], rows: list[list[str]], left: int = 1) -> str:
    """A `table` without its empty columns."""
    kept = [index for index in range(len(heads)) if any(row[index] for row in rows)]
    cells = [[row[index] for index in kept] for row in rows]
    return table([heads[index] for index in kept], cells, sum(index < left for index in kept)) if rows else ""


def count(number: int) -> str:
    """As a budget takes it: 1.81G."""
    return f"{number / 1e12:.3g}T" if 1e12 <= number < 999e12 else size(number).replace(" ", "").removesuffix("B")


def size(count: int) -> str:
    unit, name = next((pair for pair in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")) if count >= pair[0]), (1, "B"))
    return f"{count / unit:.3g} {name}" if count / unit < 999 else f"{count / unit:.0f} {name}"


def milliseconds(time: float) -> str:
    return f"{time:.3g} ms" if time < 999 else f"{time:.0f} ms"


def labelled(rows: Iterable[tuple[str, str]], width: int = 9) -> str:
    """A label that repeats is shown once, but each note and warning keeps its own."""
    lines, last = [], ""
    for label, text in rows:
        lines.append(f"{'' if label == last else label:<{width}}{printable(text)}")
        last = label if label not in ("Note", "Warning") else ""
    return "\n".join(lines)
