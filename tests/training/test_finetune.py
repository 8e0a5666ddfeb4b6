import os
import shutil
import signal
import socket
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from typer.testing import CliRunner

import qcompiler as qc
from qcompiler.cli import app
from qcompiler.data.dataset import spread
from qcompiler.frontends.naming import set_scope
from qcompiler.training.augmentation import Augmentation
from qcompiler.training.checkpoint import Checkpoint
from qcompiler.training.schedule import Schedule
from tests.graphs import constants, model, run, sqnr
from tests.trainees import FIXTURES, cnn, data_for, numbers, quantized


def mlp(head="Identity", outputs=3):
    text = f"""g (float[N,8] x) => (float[N,{outputs}] y) {{
        h = Gemm<transB=1>(x, w1, b1)
        r = Relu(h)
        z = Gemm<transB=1>(r, w2, b2)
        y = {head}(z)
    }}"""
    return model(text, w1=(16, 8), b1=16, w2=(outputs, 16), b2=outputs)


X, UNSEEN = np.random.default_rng(0).normal(size=(2, 400, 8)).astype(np.float32)
LABELLED = {"x": X, "labels": X[:, :3].argmax(1)}


def low_bit(proto):
    return qc.quantize(proto, X[:64], weight_bits=4, activation_bits=4, effort="fast").model


def accuracy(proto):
    return (run(proto, {"x": UNSEEN})[0].argmax(1) == UNSEEN[:, :3].argmax(1)).mean()


@pytest.mark.parametrize("head", ["Identity", "Softmax", "LogSoftmax"])
def test_learns_from_labels_whatever_the_model_ends_in(head):
    before = low_bit(mlp(head))
    result = qc.finetune(before, LABELLED, epochs=12, learning_rate=6)
    assert accuracy(before) < 0.6 and accuracy(result.model) > 0.8
    assert (result.report.steps, result.report.validation_samples, result.report.warnings) == (144, 40, ())
    assert result.report.after.top1 > result.report.before.top1
    assert [node.op_type for node in result.model.graph.node] == [node.op_type for node in before.graph.node]


@pytest.mark.parametrize(
    ("head", "outputs", "labels"),
    [
        ("Sigmoid", 1, X[:, 0] > 0),
        ("Identity", 3, X[:, :3] > 0),
        ("Softmax", 3, np.eye(3)[LABELLED["labels"]]),
        ("Identity", 1, 2 * X[:, 0] + 0.5),
    ],
)
def test_trains_a_float_model_on_other_kinds_of_label(head, outputs, labels):
    result = qc.finetune(mlp(head, outputs), {"x": X, "labels": labels}, epochs=8, learning_rate=60)
    assert result.report.after.loss < 0.5 * result.report.before.loss
    assert len(result.model.graph.node) == 4


@pytest.mark.parametrize("head", ["Identity", "Softmax"])
def test_distils_without_labels(head):
    before = qc.quantize(mlp(head), X[:64], weight_bits=2, effort="fast").model
    result = qc.finetune(before, X, teacher=mlp(head), epochs=15)
    wanted, old, new = (run(each, {"x": UNSEEN})[0] for each in (mlp(head), before, result.model))
    assert sqnr(wanted, new) > sqnr(wanted, old) + 1
    assert result.report.learned_from == ("teacher",)


def test_trains_another_tools_file_with_augmented_images():
    before, data = quantized("onnxruntime, reduced range")
    report = qc.finetune(
        before, {**data, "labels": np.full(64, 2)}, teacher=cnn(), epochs=4, augment="Flip, shift"
    ).report
    assert (report.learned_from, report.augmentation) == (("labels", "teacher"), ("flip", "shift"))
    assert report.after.loss < report.before.loss


def test_images_are_mirrored_only_where_that_keeps_their_class():
    sides = model("g (float[N,1,8,8] x) => (float[N,2] y) { f = Flatten(x) y = MatMul(f, w) }", w=(64, 2))
    images = data_for(sides, 200)["x"]
    for mask, mirrored in ((np.arange(64) % 8 < 4, False), (np.arange(64) < 32, True)):  # left half, top half
        weight = np.stack([mask, ~mask], 1).astype(np.float32)
        sides.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(weight, "w"))
        data = {"x": images, "labels": (images.reshape(200, -1) @ weight).argmax(1)}
        assert ("flip" in qc.finetune(sides, data, epochs=0.1).report.augmentation) == mirrored


def test_augmentation_moves_pixels_in_either_layout():
    first = torch.arange(2 * 3 * 12 * 12.0).reshape(2, 3, 12, 12)
    draws = np.array([[0.5, 0.5, 0.0], [0.99, 0.5, 0.9]])  # mirrored in place; moved up by a row
    got = Augmentation(("flip", "shift"))({"x": first}, draws)["x"]
    assert torch.equal(got[0], first[0].flip(-1)) and torch.equal(got[1, :, :-1], first[1, :, 1:])
    last = Augmentation(("flip", "shift"))({"x": first.permute(0, 2, 3, 1).contiguous()}, draws)["x"]
    assert torch.equal(last.permute(0, 3, 1, 2), got)


@pytest.mark.parametrize("options", [{"learning_rate": 1e5, "epochs": 2}, {"time_limit": 0.001}])
def test_never_returns_a_worse_model(options):
    before = low_bit(mlp())
    result = qc.finetune(before, X, teacher=mlp(), **options)
    assert result.model.SerializeToString() == before.SerializeToString()
    assert result.report.after == result.report.before and "as it came" in str(result.report)


def test_a_model_with_a_fixed_batch_trains():
    fixed = mlp()
    for value in (*fixed.graph.input, *fixed.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = 4
    report = qc.finetune(fixed, LABELLED, epochs=5, learning_rate=60).report
    assert report.steps == 60 and report.after.loss < 0.8 * report.before.loss


def test_the_schedule_ends_with_whichever_budget_ends_first():
    schedule = Schedule(steps=1000, seconds=10)
    assert [schedule.fraction(*spent) for spent in ((500, 1), (100, 5), (10, 11))] == [0.5, 0.5, 1]
    assert [schedule.rate(500, fraction) for fraction in (0.5, 1)] == pytest.approx([0.5, 0])
    assert schedule.rate(0, 0) < 0.01


@pytest.mark.parametrize(
    ("data", "options", "error", "message"),
    [
        (X, {}, qc.DataError, "no labels.*--teacher"),
        ({"x": X, "labels": np.full(400, 3)}, {}, qc.DataError, "label 3, but the model has 3 classes"),
        ({"x": X, "labels": np.zeros((400, 5))}, {}, qc.DataError, "do not fit the output 'y'"),
        (X, {"teacher": mlp(outputs=5)}, qc.ModelError, "teacher's"),
        (LABELLED, {"augment": "flip"}, qc.ConfigError, "whose one input is images"),
        (LABELLED, {"epoch": 3}, qc.ConfigError, "Did you mean 'epochs'"),
        (LABELLED, {"time_limit": -1}, qc.ConfigError, "time_limit"),
        (LABELLED, {"device": "tpu"}, qc.ConfigError, "no device 'tpu'"),
    ],
)
def test_bad_input_is_explained(data, options, error, message):
    with pytest.raises(error, match=message):
        qc.finetune(mlp(), data, **options)


@pytest.fixture
def job(tmp_path):
    onnx.save(low_bit(mlp()), tmp_path / "q.onnx")
    np.savez(tmp_path / "train.npz", **LABELLED)
    options = ["--epochs", "4", "--learning-rate", "10"]
    return ["finetune", str(tmp_path / "q.onnx"), "--data", str(tmp_path / "train.npz"), *options]


def test_the_command_shows_the_loss_and_leaves_only_its_output(job, tmp_path):
    result = CliRunner().invoke(app, [*job, "--time-limit", "5min", "-o", str(tmp_path / "out.onnx")])
    assert result.exit_code == 0, result.output
    assert "train 100%, loss" in result.stderr and "48 steps" in result.stdout
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.onnx", "q.onnx", "train.npz"]


def test_the_command_refuses_a_missing_gpu_and_its_own_input(job, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    out = str(tmp_path / "out.onnx")
    for arguments, message in (
        (["--device", "cuda", "-o", out], "needs a GPU"),
        (["-o", job[1]], "also an input"),
        (["-o", out, "--checkpoint", job[3]], "also an input"),
        (["-o", out, "--checkpoint", out], "both the checkpoint and the output"),
    ):
        result = CliRunner().invoke(app, [*job, *arguments])
        assert result.exit_code == 2 and message in result.stderr


_KILLED = """
import os, signal, sys
import qcompiler as qc

def progress(stage, done, total):
    if stage.startswith("train") and done > 0.6 * total:
        os.kill(os.getpid(), signal.SIGKILL)

qc.finetune(*sys.argv[1:3], output=sys.argv[3], epochs=4, learning_rate=10, progress=progress)
"""


def test_a_killed_run_resumes_and_ends_as_an_unbroken_one(job, tmp_path):
    files, out = (job[1], job[3]), tmp_path / "out.onnx"
    killed = subprocess.run([sys.executable, "-c", _KILLED, *files, out], timeout=300)
    assert killed.returncode == -signal.SIGKILL and not out.exists()
    saved = (tmp_path / "out.onnx.checkpoint").read_bytes()

    with pytest.raises(qc.ConfigError, match="another model, data or settings"):
        qc.finetune(*files, output=out, epochs=4, learning_rate=10, seed=1)
    assert (tmp_path / "out.onnx.checkpoint").read_bytes() == saved

    resumed = qc.finetune(*files, output=out, epochs=4, learning_rate=10).report
    assert resumed.resumed_at >= 24 and resumed.kept_step > resumed.resumed_at
    assert numbers(onnx.load(out)) == numbers(qc.finetune(*files, epochs=4, learning_rate=10).model)
    assert not (tmp_path / "out.onnx.checkpoint").exists()


def test_two_processes_give_the_result_of_one(job, tmp_path):
    # With float activations: among thousands of rounded ones, a last bit would flip some, and the runs would part.
    onnx.save(qc.quantize(mlp(), X[:64], weight_bits=4, activation_bits="float", effort="fast").model, job[1])
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *launch,
        "-m",
        "qcompiler",
        *job,
        "-o",
        tmp_path / "2.onnx",
    ]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("on 2 processes") == 1

    one, two = (
        constants(qc.finetune(job[1], job[3], epochs=4, learning_rate=10).model),
        constants(onnx.load(tmp_path / "2.onnx")),
    )
    assert not np.array_equal(one["w1_q"], constants(onnx.load(job[1]))["w1_q"])
    for name, values in one.items():
        np.testing.assert_allclose(two[name].astype(float), values.astype(float), 1e-3, 1e-4, err_msg=name)


def test_a_checkpoint_of_format_1_still_resumes():
    path = FIXTURES / "checkpoint_v1.safetensors"
    state = Checkpoint(path, "frozen", "any").load()
    assert state["standing"]["step"] == 12 and state["optimizers"][0]["state"][0]["count"] == 12
    module = qc.to_torch(FIXTURES / "checkpoint_v1.onnx", weight_training="ste", activation_training="ste")
    module.load_state_dict(state["module"])
    assert numbers(qc.to_onnx(module)) == numbers(onnx.load(FIXTURES / "checkpoint_v1_trained.onnx"))


def test_a_run_of_the_first_release_goes_on(tmp_path):
    path = shutil.copy(FIXTURES / "first_release.checkpoint", tmp_path)
    report = qc.finetune(mlp(), LABELLED, epochs=2, checkpoint=path).report
    assert (report.resumed_at, report.steps) == (12, 24)


def test_a_run_goes_on_whether_or_not_its_teacher_records_classes(tmp_path):
    def teacher(*classes):
        proto = mlp()
        for node in proto.graph.node:
            set_scope(node, "body", classes)
        return proto

    options = {"epochs": 0.1, "checkpoint": tmp_path / "c"}
    qc.finetune(mlp(), LABELLED, teacher=teacher(), **options)
    assert qc.finetune(mlp(), LABELLED, teacher=teacher("Body"), **options).report.resumed_at


@pytest.mark.parametrize("key", LABELLED)
def test_a_checkpoint_is_tied_to_every_sample_and_label(key, tmp_path):
    options = {"epochs": 0.1, "checkpoint": tmp_path / "c"}
    qc.finetune(mlp(), LABELLED, **options)
    changed = LABELLED | {key: LABELLED[key].copy()}
    row = next(row for row in range(len(X)) if row not in spread(len(X), 64))
    changed[key][row] = (changed[key][row] + 1) % 3
    with pytest.raises(qc.ConfigError, match="another model, data or settings"):
        qc.finetune(mlp(), changed, **options)
    halves = [{name: array[start : start + 200] for name, array in LABELLED.items()} for start in (0, 200)]
    assert qc.finetune(mlp(), halves, **options).report.resumed_at


def test_a_damaged_or_newer_checkpoint_is_refused(tmp_path):
    whole, checkpoint = (FIXTURES / "checkpoint_v1.safetensors").read_bytes(), Checkpoint(tmp_path / "c", "frozen", "")
    newer = whole.replace(b'format_version\\": 1', b'format_version\\": 2')
    for content, message in ((whole[:-9], "not a whole checkpoint"), (b"", "not a whole"), (newer, "Upgrade it")):
        checkpoint.path.write_bytes(content)
        with pytest.raises(qc.ConfigError, match=message):
            checkpoint.load()


def test_without_torch_one_line_says_what_to_install(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    calls = (lambda: qc.to_torch("m.onnx"), lambda: qc.finetune("m.onnx", X), lambda: qc.prepare_qat("m.onnx", X))
    for call in (*calls, lambda: qc.to_onnx(None), lambda: qc.register_op, lambda: qc.register_quantizer):
        with pytest.raises(qc.ConfigError, match=r'needs torch: .* pip install "\.\[torch\]"'):
            call()
