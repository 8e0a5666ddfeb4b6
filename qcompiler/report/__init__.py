"""The records of what was found, as data, as text and as a page."""

from qcompiler.report.records import Paged


def _framed(record: Paged) -> str:
    from qcompiler.report.page.document import framed  # only a notebook needs the templates and charts

    return framed(record)


Paged._framed = _framed
