import sys

import pytest

import qcompiler as qc
from tests.networks import compiled, residual


@pytest.fixture(params=["terminal", "notebook"])
def watched(request, monkeypatch, capsys):
    def watch():
        if request.param == "terminal":
            monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
            monkeypatch.setenv("TERM", "xterm")
        else:
            monkeypatch.setitem(sys.modules, "ipykernel", sys)
        return capsys

    return watch


@pytest.mark.parametrize("work", [compiled, qc.convert])
def test_is_drawn_where_somebody_watches(watched, work):
    captured = watched()
    work(residual())
    shown = captured.readouterr()
    assert "verify" in shown.err and not shown.out


def test_can_be_silenced_or_taken_over(watched):
    captured, stages = watched(), []
    compiled(residual(), progress=False)
    compiled(residual(), progress=lambda stage, done, total: stages.append(stage))
    assert captured.readouterr() == ("", "") and "calibrate" in stages


def test_a_log_file_gets_none(capsys):
    compiled(residual())
    assert capsys.readouterr() == ("", "")
