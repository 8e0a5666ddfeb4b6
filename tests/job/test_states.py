import json

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import qcompiler as qc
from qcompiler.cli import app
from tests.graphs import model, run, sqnr

STATE = {"h_next": "h"}


def stream(state="float[N,16] h"):
    """It forgets slowly, so that errors of single steps add up."""
    text = f"""g (float[N,8] x, {state}) => (float[N,16] h_next, float[N,4] y) {{
        a = MatMul(x, w)
        b = MatMul(h, u)
        h_next = Add(a, b)
        y = MatMul(h_next, v)
    }}"""
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(16, 16)))[0]
    return model(text, w=(8, 16), u=(0.99 * turn).astype(np.float32), v=(16, 4))


def frames(sequences=8, steps=100, seed=1):
    return np.random.default_rng(seed).normal(size=(sequences, steps, 8)).astype(np.float32)


def streamed(proto, x):
    """Each step's feeds and output, for all sequences at once."""
    h, found = np.zeros((len(x), 16), np.float32), []
    for step in x.swapaxes(0, 1):
        feeds = {"x": step, "h": h}
        h, y = run(proto, feeds, optimized=True)
        found.append((feeds, y))
    return found


def streamed_db(before, after):
    return sqnr(*(np.stack([y for _, y in streamed(each, frames(seed=2))]) for each in (before, after)))


def test_the_summary_shows_the_drift_that_single_steps_hide():
    before, options = stream(), {"passes": {"repair": False}}
    looped = qc.quantize(before, {"x": frames()}, state=STATE, **options)
    single = qc.quantize(before, [feeds for feeds, _ in streamed(before, frames())], **options)
    assert looped.report.sqnr_db == pytest.approx(streamed_db(before, looped.model), abs=2)
    assert single.report.sqnr_db > streamed_db(before, single.model) + 10
    assert [output.name for output in looped.report.outputs] == ["y"] and looped.report.held_out


def test_a_floor_holds_in_the_loop():
    before = stream()
    result = qc.quantize(before, {"x": frames()}, state=STATE, min_sqnr=32)
    assert result.report.repairs and streamed_db(before, result.model) > 31


@pytest.mark.parametrize("data", [frames(1, 200), frames(1, 200)[0], [frames(1, 120)[0], frames(1, 80)[0]]])
def test_one_sequence_or_several_of_any_length(data):
    assert qc.quantize(stream(), data, state="h_next=h").report.samples == 50


@pytest.mark.parametrize(
    ("state", "data", "cause"),
    [
        ("h_nxt=h", frames(), "no output of the model.*h_next"),
        ("h=h_next", frames(), "'h', which is no output"),
        ("h_next", frames(), "OUTPUT=INPUT"),
        (["h_next=h", "y=h"], frames(), "two outputs into one input"),
        ("y=h", frames(), r"'y' is float32 \(1, 4\), and cannot be fed into 'h'"),
        (STATE, frames()[..., :5], r"\(sequences, steps, ...\)"),
        (STATE, frames(8, 1), "two steps or more"),
        (STATE, "synthetic", "real sequences"),
    ],
)
def test_what_does_not_fit_is_named(state, data, cause):
    with pytest.raises((qc.ConfigError, qc.DataError), match=cause):
        qc.quantize(stream(), data, state=state)


def test_a_state_that_grows_is_refused():
    text = """g (float[N,1,8] x, float[N,T,8] past) => (float[N,U,8] y, float[N,U,8] now) {
        now = Concat<axis=1>(past, x)
        y = MatMul(now, w)
    }"""
    with pytest.raises(qc.ConfigError, match="keep their shape"):
        qc.quantize(model(text, w=(8, 8)), frames()[:, :, None], state={"now": "past"})


def test_on_the_command_line_with_a_page_and_a_saved_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(stream(), "m.onnx")
    np.savez("d.npz", x=frames(4, 50))
    for options in ("--state h_next=h --report page --save-config c.toml -o a.onnx", "--config c.toml -o b.onnx"):
        done = CliRunner().invoke(app, f"quantize m.onnx --data d.npz {options}")
        assert done.exit_code == 0, done.output
    assert onnx.load("a.onnx") == onnx.load("b.onnx")
    assert "--state h_next=h" in " ".join(json.loads((tmp_path / "page/report.json").read_text())["run"]["command"])
