import copy
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import qcompiler as qc
from qcompiler.passes import refine
from qcompiler.training import loop
from tests.graphs import constants, model, run, samples, sqnr

NET = """g (float[N,3,8,8] x) => (float[N,6] y) {
    a = Conv<pads=[1,1,1,1]>(x, w1, b1)
    r = Relu(a)
    b = Conv<pads=[1,1,1,1]>(r, w2, b2)
    s = Relu(b)
    c = Conv(s, w3, b3)
    d = Add(c, r)
    t = Relu(d)
    e = Conv<strides=[2,2]>(t, w4, b4)
    u = Relu(e)
    f = Flatten(u)
    y = Gemm<transB=1>(f, w5, b5)
}"""
SHAPES = {"w1": (8, 3, 3, 3), "w2": (8, 8, 3, 3), "w3": (8, 8, 1, 1), "w4": (4, 8, 2, 2), "w5": (6, 64)}
# Rounding to nearest leaves much for a few steps to find.
NEAREST = {"weight_bits": 4, "passes": {"round_weights": False, "refit_layers": False, "correct_biases": False}}


@pytest.fixture(scope="module")
def net():
    return model(NET, **SHAPES, b1=8, b2=8, b3=8, b4=4, b5=6)


def refined(net, options=NEAREST, output=None, **refinement):
    return qc.quantize(
        net,
        samples(net, 96),
        effort="max",
        refinement={"epochs": 4, "batch_size": 8, **refinement},
        output=output,
        **options,
    )


def start_of(net, options=NEAREST):
    return refined(net, {**options, "passes": {**options.get("passes", {}), "refine": False}})


def quality(net, result):
    fresh, batch_free = samples(net, 256, seed=7), copy.deepcopy(result.model)
    for info in (*batch_free.graph.input, *batch_free.graph.output):  # some targets fix it
        info.type.tensor_type.shape.dim[0].dim_param = "N"
    return sqnr(run(net, fresh)[0], run(batch_free, fresh)[0])


def integers(result):
    stored = constants(result.model)
    return np.concatenate([stored[f"{name}_q"].astype(np.int32).ravel() for name in SHAPES])


@pytest.fixture(scope="module")
def start(net):
    return start_of(net)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rounding": "soft"},
        {"rounding": "fixed"},
        {"rounding": "soft", "scope": "blocks", "epochs": 2},
        {"weighting": "layer"},
        {"weighting": "sample"},
        {"weighting": "outputs"},
    ],
    ids=str,
)
def test_every_method_does_better_on_fresh_samples(net, start, options):
    result = refined(net, **options)
    assert quality(net, result) > quality(net, start) + 1
    assert result.report.held_out and not result.report.float_layers and not result.report.violations
    assert any("steps of refinement lowered" in note for note in result.report.notes)
    assert np.abs(integers(result) - integers(start)).max() <= (options.get("rounding") != "fixed")


@pytest.mark.parametrize(
    ("widths", "least_gain"), [({"weight_bits": 2}, 0.8), ({"weight_bits": 4, "activation_bits": 4}, 0.2)], ids=str
)
def test_does_better_than_the_closed_form_too(net, widths, least_gain):
    result, start = refined(net, widths, epochs=30, batch_size=None), start_of(net, widths)
    closed = qc.quantize(net, samples(net, 96), **widths)
    assert quality(net, result) > max(quality(net, start), quality(net, closed) + least_gain)
    assert (integers(result) != integers(start)).any()


@pytest.mark.parametrize("activations", ["quantized", "gradual", "drop"])
def test_learns_the_ranges_of_narrow_activations_but_not_one_that_a_rule_gave(net, activations):
    options = {**NEAREST, "activation_bits": 4, "rules": [{"select": {"name": "u"}, "activation_range": (0, 3)}]}
    before, after = start_of(net, options), refined(net, options, activations=activations)
    assert quality(net, after) > quality(net, before) + 0.3
    assert constants(after.model)["s_s"] != constants(before.model)["s_s"]
    assert constants(after.model)["u_s"] == np.float32(0.2)


@pytest.mark.parametrize(
    "grid",
    [
        {"target": "pot"},
        {"target": "qnn-htp", "weight_bits": 8, "weight_method": "uniform", "activation_bits": 16},
        {"target": "imx500", "weight_method": "symmetric_codebook"},
    ],
    ids=lambda grid: grid["target"],
)
def test_keeps_to_the_grid_of_the_target(net, grid):
    options = {**NEAREST, **grid}
    result = refined(net, options, epochs=10)
    least_gain = 0.1 if options["weight_bits"] == 8 else 2  # a fine grid leaves little to find
    assert quality(net, result) > quality(net, start_of(net, options)) + least_gain
    assert not result.report.violations


def test_learns_through_a_confident_softmax_and_keeps_a_floor():
    text = NET.replace("y = Gemm<transB=1>(f, w5, b5)", "z = Gemm<transB=1>(f, w5, b5) y = Softmax(z)")
    weights = {**SHAPES, "w5": 8 * constants(model(NET, **SHAPES))["w5"]}
    net = model(text, seed=1, **weights, b1=8, b2=8, b3=8, b4=4, b5=6)
    options = {**NEAREST, "min_sqnr": 1}
    result = refined(net, options)
    assert quality(net, result) > quality(net, start_of(net, options))
    assert any("steps of refinement lowered" in note for note in result.report.notes)
    assert [output.name for output in result.model.graph.output] == ["y"] and "floor holds" in str(result.report)


def test_without_scales_only_integers_and_biases_change(net, start):
    before, after = constants(start.model), constants(refined(net, scales=False).model)
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert "b5_q" in changed and all(name.endswith("_q") for name in changed)


def test_a_run_that_does_harm_leaves_the_closed_form_result(net, start):
    result = refined(net, loss=lambda got, wanted: -(got["y"] - wanted["y"]).square().mean(), epochs=1)
    assert result.model.SerializeToString() == start.model.SerializeToString()
    assert any("did no better on 24 held-out samples" in warning for warning in result.report.warnings)


def test_takes_the_users_loss_optimizers_callback_and_data(net, start):
    seen, sizes, groups = [], set(), {}

    def loss(got, wanted):
        sizes.add(len(got["y"]))
        return (got["y"] - wanted["y"]).abs().mean()

    def optimizers(given):
        groups.update({kind: len(parameters) for kind, parameters in given.items()})
        return torch.optim.Adam(given["biases"], 0.003)

    own = {"loss": loss, "optimizers": optimizers, "callback": lambda *state: seen.append(state)}
    result = refined(net, **own, data=samples(net, 200, seed=3), batch_size=20, epochs=3)
    assert groups == {"integers": 5, "weight_scales": 5, "activation_scales": 0, "biases": 5} and sizes == {20}
    assert [step for step, _, _ in seen] == list(range(30)) and seen[-1][2] < seen[0][2]
    assert quality(net, result) > quality(net, start)
    np.testing.assert_array_equal(integers(result), integers(start))


@pytest.mark.parametrize("scope", ["network", "blocks"])
def test_a_stopped_run_goes_on_from_its_checkpoint(net, tmp_path, monkeypatch, scope):
    def stop(step, fraction, loss):
        if fraction > 0.5:
            raise KeyboardInterrupt

    output, checkpoint, options = tmp_path / "out.onnx", tmp_path / "out.onnx.checkpoint", {"scope": scope, "epochs": 2}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "_SAVE_SECONDS", 0)
        patch.setattr(loop, "_SAVE_SHARE", 1e9)
        refined(net, output=output, callback=stop, **options)
    assert checkpoint.exists() and not output.exists()
    with pytest.raises(qc.ConfigError, match="another model, data or settings"):
        refined(net, output=output, scales=False, **options)
    resumed = refined(net, output=output, **options)
    assert any("went on from step" in note for note in resumed.report.notes)
    assert resumed.model.SerializeToString() == refined(net, **options).model.SerializeToString()
    assert list(tmp_path.iterdir()) == [output]


def test_a_run_that_an_earlier_release_began_goes_on_by_its_method(net, start, tmp_path):
    path = shutil.copy(Path(__file__).parents[1] / "fixtures" / "retraining" / "refinement_v1.checkpoint", tmp_path)
    options = {**NEAREST, "passes": {**NEAREST["passes"], "balance_channels": False}}
    result = refined(net, options, checkpoint=path)
    assert any("went on from step 19" in note for note in result.report.notes)
    assert quality(net, result) > quality(net, start_of(net, options)) + 1


def test_without_gradients_narrow_activations_keep_the_closed_form_and_it_says_so():
    net = model("g (float[N,4,4] x) => (float[N] y) { a = MatMul(x, w) y = Det(a) }", w=(4, 4))
    result = qc.quantize(net, samples(net, 96), effort="max", activation_bits=4)
    assert "Refinement cannot run" in str(result.report)


def test_the_schedule_ends_before_the_time_limit(net, monkeypatch):
    now, steps = [0.0], []

    def slow(step, fraction, loss):
        now[0] += 1
        steps.append(fraction)

    monkeypatch.setattr(refine.time, "monotonic", lambda: now[0])
    result = refined(net, {**NEAREST, "time_limit": "0.5min"}, callback=slow, epochs=None)
    assert 24 <= len(steps) <= 28 and steps[-1] > 0.9 and "time limit" not in str(result.report)


def test_a_limit_that_leaves_no_time_says_so(net, start):
    result = refined(net, {**NEAREST, "time_limit": 0.001})
    assert result.model.SerializeToString() == start.model.SerializeToString()
    assert "left no time to refine" in str(result.report) and "over its time limit" in str(result.report)


def test_two_processes_learn_what_one_does_and_write_once(net, tmp_path):
    onnx.save(net, tmp_path / "net.onnx")
    np.savez(tmp_path / "data.npz", **samples(net, 96))
    (tmp_path / "config.toml").write_text(
        "[passes]\nround_weights = false\nrefit_layers = false\ncorrect_biases = false\n[refinement]\nepochs = 4\n"
        "batch_size = 8\n"
    )
    launch = "torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    launch += " --local-addr 127.0.0.1"
    command = (
        "qcompiler quantize net.onnx --data data.npz -o out.onnx --weight-bits 4 --effort max --config config.toml"
    )
    done = subprocess.run(
        [sys.executable, "-m", *launch.split(), "-m", *command.split()],
        cwd=tmp_path,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0 and done.stdout.count("Wrote") == 1, done.stderr
    fresh = samples(net, 256, seed=7)
    together = sqnr(run(net, fresh)[0], run(onnx.load(tmp_path / "out.onnx"), fresh)[0])
    assert together == pytest.approx(quality(net, refined(net)), abs=0.5)
    assert not (tmp_path / "out.onnx.checkpoint").exists()


def test_without_torch_it_says_so_before_reading_anything(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "torch" else find(name))
    with pytest.raises(qc.ConfigError, match=r"--effort max needs torch.*\[torch\]"):
        qc.quantize("missing.onnx", "missing.npz", effort="max")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"effort": "standard", "passes": {"refine": True}}, 'effort = "max" only'),
        ({"refinement": {"scope": "blocks", "weighting": "outputs"}}, "does not reach them"),
        ({"refinement": {"loss": lambda got, wanted: 1.0}}, "one number"),
        ({"refinement": {"optimizers": lambda groups: None}}, "torch optimizer"),
        ({"device": "cuda:99"}, "GPU"),
        ({"time_limit": 0}, "time_limit"),
    ],
)
def test_refuses_wrong_options(net, options, message):
    with pytest.raises(qc.ConfigError, match=message):
        qc.quantize(net, samples(net, 16), **{"effort": "max", **options})


def test_its_options_are_not_dropped_in_silence_at_another_effort(net):
    assert "no effect without --effort max" in str(qc.quantize(net, samples(net), refinement={"epochs": 2}).report)


def test_a_checkpoint_never_replaces_the_output_or_the_data(net, tmp_path):
    np.savez(data := tmp_path / "more.npz", **samples(net, 40))
    for checkpoint in (tmp_path / "out.onnx", data):
        with pytest.raises(qc.OutputError, match="Choose another path"):
            refined(net, output=tmp_path / "out.onnx", data=data, checkpoint=checkpoint)


def test_refines_blocks_of_weights_behind_a_table_with_rare_rows():
    text = """g (int64[N,6] ids) => (float[N,6,8] y) {
        e = Gather(table, ids) a = MatMul(e, v) r = Relu(a) y = MatMul(r, w)
    }"""
    net, random = model(text, table=(400, 128), v=(128, 64), w=(64, 8)), np.random.default_rng(0)
    data, fresh = ({"ids": np.minimum(random.zipf(1.3, (count, 6)), 400) - 1} for count in (128, 512))
    options = {"weight_bits": 4, "activation_bits": "float", "effort": "max", "refinement": {"epochs": 20}}
    before, after = (
        qc.quantize(net, data, **options, passes={**NEAREST["passes"], "refine": on}) for on in (False, True)
    )
    levels = [sqnr(run(net, fresh)[0], run(each.model, fresh)[0]) for each in (before, after)]
    assert levels[1] > levels[0] + 1
