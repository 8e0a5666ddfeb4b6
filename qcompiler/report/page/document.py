"""From a record to HTML, with its style, its scripts and its data inside."""

from __future__ import annotations

import base64
import functools
import gzip
import html
import json
import re
from dataclasses import replace
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup
from pydantic import BaseModel

from qcompiler.errors import printable
from qcompiler.report.comparison import Comparison
from qcompiler.report.details import DetailedReport, DetailedTraining
from qcompiler.report.frontier import Sweep
from qcompiler.report.page.frontier import of_sweep
from qcompiler.report.page.parts import TONES, Drawer, Page, anchor
from qcompiler.report.page.pruning import of_pruning
from qcompiler.report.page.quantization import of_comparison, of_quantization, of_training
from qcompiler.report.pruning import PruningReport
from qcompiler.report.schema import Report
from qcompiler.report.training import TrainingReport
from qcompiler.version import __version__

_SPANS = re.compile(r"`([^`']+)`|((?<!\w)'.*?'(?!\w)|.)")


def render(record: BaseModel) -> str:
    page, kept = _page(record), list[Any]()

    def keep(item: Any) -> int:
        kept.append(_shown(item) if isinstance(item, Drawer) else item)
        return len(kept) - 1

    sections = [section for section in page.sections if section]
    return _template().render(
        page=page,
        sections=sections,
        anchor=anchor,
        anchored={row.anchor for section in sections if section.table for row in section.table.rows if row.anchor},
        tones=TONES,
        keep=keep,
        contents=lambda: _packed(json.dumps(kept, default=vars, separators=(",", ":"), allow_nan=False)),
        plotly=_plotly(),
        style=Markup(_asset("page.css")),
        script=Markup(_asset("page.js")),
        version=__version__,
    )


def framed(record: BaseModel) -> str:
    """For a notebook: in a frame, so that the two documents' styles and scripts stay apart."""
    return (
        '<iframe title="qcompiler report" sandbox="allow-scripts" style="width: 100%; height: 760px; border: 0" '
        f'srcdoc="{html.escape(render(record))}"></iframe>'
    )


def _page(record: BaseModel) -> Page:
    match record:
        case Report():
            return of_quantization(DetailedReport(**dict(record)))
        case TrainingReport():
            return of_training(DetailedTraining(**dict(record)))
        case Comparison():
            return of_comparison(record)
        case PruningReport():
            return of_pruning(record)
        case Sweep():
            return of_sweep(record)
    raise TypeError(f"there is no page for a {type(record).__name__}")


def _shown(drawer: Drawer) -> Drawer:
    """The script writes these, so the template's care does not reach them."""
    facts, entries = ([(printable(a), printable(b)) for a, b in pairs] for pairs in (drawer.facts, drawer.entries))
    return replace(drawer, facts=facts, entries=entries, advice=())  # the template writes that


def _prose(text: str) -> Markup:
    """What stands in backticks is code. A name, which stands in quotes, stays as it is."""
    spans = _SPANS.findall(printable(text))
    return Markup().join(Markup("<code>{}</code>").format(code) if code else plain for code, plain in spans)


def _lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def _visible(value: object) -> object:
    """Control characters, and those that turn the direction of text, are spelled out."""
    return printable(value) if type(value) is str else value


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, finalize=_visible, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["lines"] = lambda text: Markup.escape(_lines(text))
    environment.filters["prose"] = _prose
    return environment.from_string(_asset("page.html"))


def _asset(name: str) -> str:
    return files("qcompiler.report.page").joinpath(name).read_text(encoding="utf-8")


@functools.cache
def _plotly() -> Markup:
    from plotly.offline import get_plotlyjs

    return _packed(get_plotlyjs())


def _packed(text: str) -> Markup:
    """The browser unpacks it. Plotly alone would take nearly 5 MB."""
    return Markup(base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode())
