import json

import pytest

import qcompiler as qc
from tests.reports import FIXTURES, RECORDS, frozen, write


def holds(new, old):
    """Keys may be added."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], item) for key, item in old.items())
    return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old


@pytest.mark.parametrize("kind", RECORDS)
def test_format_1_opens_and_is_written_with_nothing_lost(kind, tmp_path):
    old = json.loads((FIXTURES / f"{kind}_v1.json").read_text())
    assert (old["kind"], old["format_version"]) == (kind, 1)
    write(frozen(kind), tmp_path)
    assert holds(json.loads((tmp_path / "report.json").read_text()), old)
    with pytest.raises(ValueError, match="format_version"):
        RECORDS[kind].model_validate({**old, "format_version": 2})


@pytest.mark.parametrize("name", ["report", "quantization"])
def test_a_report_of_format_1_opens(name):
    text = (FIXTURES / f"{name}_v1.json").read_text()
    report = qc.Report.model_validate_json(text)
    assert holds(json.loads(report.model_dump_json()), json.loads((FIXTURES / "report_v1.json").read_text()))
    assert [layer.name for layer in report.layers] == ["stem", "wide", "back", "head"]
    assert "weights=3bits holds" in str(report)
