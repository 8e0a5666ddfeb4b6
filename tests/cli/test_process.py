"""What only a process of its own can show: imports, signals, encodings and a full disk."""

import os
import resource
import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests.graphs import model, samples
from tests.random_graphs import random_model

QUANTIZE = ["quantize", "model.onnx", "--data", "data.npz", "-o", "out.onnx"]
INTERRUPTED = "error: interrupted. The inputs are as they were, and no output is half written."


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    prepare(model("g (float[N,256] x) => (float[N,256] y) { y = MatMul(x, w) }", w=(256, 256)))
    (tmp_path / "out.onnx").write_bytes(b"earlier")
    return tmp_path


def prepare(proto):
    onnx.save(proto, "model.onnx")
    np.savez("data.npz", **samples(proto))


def command(arguments, prelude=""):
    return [sys.executable, "-c", f"{prelude}\nfrom qcompiler.__main__ import main\nmain()", *arguments]


def launch(arguments, prelude="", env=None, **options):
    env = {**os.environ, **(env or {})}
    return subprocess.run(command(arguments, prelude), capture_output=True, text=True, env=env, timeout=120, **options)


def messages(stderr):
    return [line for line in stderr.splitlines() if not line.endswith(" ...")]


def assert_untouched(folder):
    assert sorted(path.name for path in folder.iterdir()) == ["data.npz", "model.onnx", "out.onnx"]
    assert (folder / "out.onnx").read_bytes() == b"earlier"


LIST_IMPORTS = "import atexit, sys; atexit.register(lambda: print('\\n', *sys.modules))"


def test_help_imports_nothing_heavy():
    done = launch(["quantize", "--help"], LIST_IMPORTS)
    assert "Example: qcompiler quantize" in done.stdout
    assert not {"numpy", "onnx", "onnxruntime", "torch"} & set(done.stdout.splitlines()[-1].split())


def test_a_run_imports_no_framework_suits_any_terminal_and_repeats_exactly(folder):
    proto = random_model(3)
    proto.graph.node.append(onnx.helper.make_node("Neg", [proto.graph.output[0].name], ["выход\x1b[2J"]))
    proto.graph.output[0].name = "выход\x1b[2J"
    prepare(proto)
    written = []
    for hashes, encoding in (("1", "ascii"), ("2", "utf-8")):
        done = launch(QUANTIZE, LIST_IMPORTS, {"PYTHONHASHSEED": hashes, "PYTHONIOENCODING": encoding})
        assert (done.returncode, messages(done.stderr)) == (0, [])
        assert r"\x1b[2J" in done.stdout
        assert done.stdout.isascii() == (encoding == "ascii")
        assert not {"torch", "keras", "onnxscript"} & set(done.stdout.splitlines()[-1].split())
        written.append((folder / "out.onnx").read_bytes())
    assert written[0] == written[1]


def test_a_full_disk(folder):
    done = launch(QUANTIZE, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)))
    (message,) = messages(done.stderr)
    assert (done.returncode, "Free some space" in message) == (2, True), message
    assert_untouched(folder)


ON_EVENT = """
import signal, sys, time
signal.signal(signal.SIGINT, signal.default_int_handler)
class Finalized:
    def __del__(self): signal.raise_signal(signal.SIGINT)
def hook(event, details, fired=[]):
    if {when} and not fired:
        fired.append(event)
        {what}
sys.addaudithook(hook)
"""
CTRL_C = "signal.raise_signal(signal.SIGINT)"
MOMENTS = {
    "the_first_import": (
        "event == 'import' and 'qcompiler' in sys.modules and details[0] != 'qcompiler.__main__'",
        CTRL_C,
    ),
    "setting_up_the_watch": ("event == 'socket.__new__'", CTRL_C),
    "importing_the_command_line": ("event == 'import' and details[0] == 'typer'", CTRL_C),
    "importing_an_extension": ("event == 'import' and details[0] == 'numpy.exceptions'", CTRL_C),
    "in_a_finalizer": (
        "event == 'import' and details[0] == 'numpy'",
        "Finalized(); [time.sleep(0.01) for _ in range(9999)]",
    ),
    "writing": ("event == 'os.chmod'", CTRL_C),
    "terminated_while_writing": ("event == 'os.chmod'", "signal.raise_signal(signal.SIGTERM)"),
}


@pytest.mark.parametrize("moment", MOMENTS)
def test_ctrl_c(moment, folder):
    when, what = MOMENTS[moment]
    done = launch(QUANTIZE, ON_EVENT.format(when=when, what=what))
    assert (done.returncode, messages(done.stderr)) == (130, [INTERRUPTED])
    assert_untouched(folder)


def test_ctrl_c_while_the_outputs_take_their_places_is_too_late(folder):
    done = launch([*QUANTIZE, "--save-config", "c.toml"], ON_EVENT.format(when="event == 'os.rename'", what=CTRL_C))
    assert (done.returncode, messages(done.stderr)) == (0, [])
    assert onnx.load("out.onnx").graph.node and (folder / "c.toml").exists()


def test_ctrl_c_stops_a_model_that_never_ends(folder):
    endless = """g (float[N,8] x) => (float[N,8] y) { y = Loop("", yes, x) <body =
        l (int64 i, bool go, float[N,8] h) => (bool on, float[N,8] o) { on = Identity(go)  o = Neg(h) }> }"""
    prepare(model(endless, yes=np.array(True)))
    prelude = f"""
import os, signal, threading, onnxruntime
signal.signal(signal.SIGINT, signal.default_int_handler)
run = onnxruntime.InferenceSession.run
def watched(*arguments):
    threading.Timer(0.3, os.kill, (os.getpid(), {int(signal.SIGINT)})).start()
    return run(*arguments)
onnxruntime.InferenceSession.run = watched"""
    done = launch(QUANTIZE, prelude)
    assert (done.returncode, messages(done.stderr)) == (130, [INTERRUPTED])
    assert_untouched(folder)
