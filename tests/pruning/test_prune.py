"""`prune` as users meet it."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import qcompiler as qc
from qcompiler.cli import app
from qcompiler.pruning import costs, pruner
from qcompiler.report.pruning import PruningReport
from tests.graphs import constants, model, run, samples
from tests.pruning.oracle import float_bytes, kept, pruned

FIXTURE = Path(__file__).parents[1] / "fixtures" / "pruning_v1.json"


def network(width=32):
    return model(
        """g (float[N,3,6,6] x) => (float[N,4] y) {
            ["/stem/Conv"] a = Conv(x, w1, b1)  r = Relu(a)  ["/body/Conv"] b = Conv(r, w2, b2)  s = Relu(b)
            p = GlobalAveragePool(s)  f = Flatten(p)  ["/head/Gemm"] y = Gemm<transB=1>(f, w3) }""",
        w1=(width, 3, 3, 3), b1=width, w2=(width, width, 1, 1), b2=width, w3=(4, width),
    )  # fmt: skip


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(proto := network(), "model.onnx")
    np.savez("data.npz", **samples(proto))
    return lambda *more: CliRunner().invoke(app, ["prune", "model.onnx", "--data", "data.npz", *more])


def test_the_command_writes_a_model_and_its_report(command):
    done = command("--keep", "weights=60%", "--keep", "macs=20k", "-o", "out.onnx", "--report", "report")
    assert done.exit_code == 0, done.output
    assert "weights=60% holds" in done.stdout
    assert "13 held-out samples" in done.stdout
    written = onnx.load("out.onnx")
    shapes = {name: array.shape for name, array in constants(written).items()}
    report = PruningReport.model_validate_json(Path("report/report.json").read_text())
    assert report.after.weight_bytes == float_bytes(written) <= 0.6 * float_bytes(network())
    assert report.after.macs == 16 * (np.prod(shapes["w1"]) + np.prod(shapes["w2"])) + np.prod(shapes["w3"]) <= 20_000
    assert (written.graph.input, written.graph.output) == (network().graph.input, network().graph.output)


def test_a_budget_out_of_reach_exits_3_with_the_least_that_works(command):
    done = command("--keep", "weights=1%", "-o", "out.onnx")
    assert done.exit_code == 3
    assert "the least that pruning can reach is 592 (7.2%)" in done.stderr
    assert not Path("out.onnx").exists()
    assert command("--keep", "weights=592B", "-o", "out.onnx").exit_code == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--keep 50%", "KEY=VALUE"),
        ("--keep weight=50%", "Did you mean 'weights'"),
        ("--keep weights=0.5", "such as 50% or 3MB"),
        ("--keep weights=4bits", "such as 50% or 3MB"),
        ("--keep macs=3MB", "such as 50% or 1.5G"),
        ("--keep macs=150%", "at most 100%"),
        ("--keep macs=50% --keep macs=60%", "twice"),
        ("--keep macs=50% --score hesian", "Did you mean 'hessian'"),
        ("--keep macs=50% --protect /stem/Cnv", "Did you mean '/stem/Conv'"),
        ("--keep macs=50% --channel-group 0", "channel_group"),
        ("--keep macs=50% -o model.onnx", "also an input"),
        ("--keep macs=50% --report out.onnx", "both the output and the report"),
    ],
)
def test_bad_input_exits_2_before_any_work(command, arguments, message):
    done = command("-o", "out.onnx", *arguments.split())
    assert done.exit_code == 2
    assert message in done.stderr
    assert "hessian ..." not in done.stderr
    assert sorted(path.name for path in Path().iterdir()) == ["data.npz", "model.onnx"]


@pytest.mark.parametrize("protect", ["/head/Gemm", "head", "*/Gemm", qc.Select(op="Gemm"), [{"regex": "^/he"}]])
def test_a_protected_layer_stays_as_it_is(protect):
    result = pruned(network(), protect=protect, repair=True)
    assert np.array_equal(constants(result.model)["w3"], constants(network())["w3"])
    assert kept(result)["/stem/Conv"] < 32
    assert ["protected" in (layer.reason or "") for layer in result.report.layers] == [False, True, True]


def test_channels_stay_in_the_targets_groups():
    result = pruned(network(96), target="imx500", channel_group=None)
    assert {count % 32 for count in list(kept(result).values())[:2]} == {0}
    assert {count % 5 for count in list(kept(pruned(network(), "macs=30%", channel_group=5)).values())[:2]} == {0}


def test_the_lowest_scores_go():
    def by_number(name, weights):
        weights[:] = 0
        return np.arange(len(weights))

    proto = network()
    first = pruned(proto, score=by_number).report.layers[0]
    assert first.scores == tuple(range(32))
    assert list(first.mask) == sorted(first.mask) != [True] * 32
    mask = np.array(pruned(proto, score="magnitude").report.layers[0].mask)
    norms = np.square(constants(network())["w1"]).sum((1, 2, 3))
    assert norms[mask].min() > norms[~mask].max()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda weights: 0, "TypeError"),
        (lambda name, weights: weights, r"shape \(32, 27\)"),
        (lambda name, weights: -np.ones(len(weights)), "returned -1"),
    ],
)
def test_a_faulty_score_function_is_named(function, message):
    with pytest.raises(qc.ConfigError, match=message):
        pruned(network(), score=function)


def test_a_model_within_its_budget_is_left_alone():
    proto = network()
    result = qc.prune(proto, feeds := samples(proto), keep="weights=100%")
    assert np.array_equal(run(result.model, feeds)[0], run(proto, feeds)[0])
    assert "nothing was removed" in str(result.report)


def test_a_poor_result_warns():
    assert "far from the original" in " ".join(pruned(network(), "macs=5%").report.warnings)


def test_a_miscounted_budget_is_not_handed_over(monkeypatch):
    real = costs.foreseen
    monkeypatch.setattr(
        pruner.costs, "foreseen", lambda *given: {k: costs.Cost(c.matrix / 1.5) for k, c in real(*given).items()}
    )
    with pytest.raises(qc.VerificationError, match="over the"):
        pruned(network(), "weights=30%")


def test_the_same_seed_gives_the_same_file_and_the_original_is_not_changed():
    proto = network()
    first, second = (qc.prune(proto, samples(proto), keep="macs=50%").model for _ in range(2))
    assert first == second
    assert proto == network()


def test_prune_finetune_and_quantize_chain():
    proto = network()
    data = samples(proto, 128)
    small = qc.prune(proto, data, keep="macs=30%").model
    tuned = qc.finetune(small, data, teacher=proto, epochs=3)
    assert tuned.report.after.loss < tuned.report.before.loss
    final = qc.quantize(tuned.model, data, effort="fast")
    assert final.report.sqnr_db > 25
    with pytest.raises(qc.ModelError, match="quantized already"):
        qc.prune(final.model, data, keep="macs=50%")


def test_takes_a_torch_module():
    import torch

    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 3)).eval()
    result = qc.prune(net, torch.randn(64, 8), keep="weights=60%")
    assert list(kept(result).values()) == [16, 3]


def test_takes_a_keras_file(reference):
    folder = reference.prepare("resnet8")
    report = qc.prune(folder / "model.h5", folder / "calibration.npz", keep="macs=75%").report
    assert report.agreement > 65
    assert [layer.group is None for layer in report.layers] == [False] * 9 + [True]
    assert all((layer.reason is None) == (layer.kept < layer.channels) for layer in report.layers)


def test_magnitude_scores_need_no_torch(command):
    script = """import sys, qcompiler as qc
qc.prune("model.onnx", "data.npz", keep="macs=50%", score="magnitude")
assert "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_opens_a_report_of_version_1_and_refuses_a_later_one():
    report = PruningReport.model_validate_json(FIXTURE.read_text())
    assert [layer.channels for layer in report.layers] == [8, 8, 4]
    assert "macs=50% holds" in str(report)
    with pytest.raises(ValueError, match="format_version"):
        PruningReport.model_validate(json.loads(FIXTURE.read_text()) | {"format_version": 2})
