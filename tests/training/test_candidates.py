"""Quantizers that hold several widths."""

import copy

import numpy as np
import pytest
import safetensors.torch
import torch

import qcompiler as qc
from qcompiler.qdq import metadata
from tests.graphs import model, run, sqnr
from tests.trainees import FORMS, cnn, data_for, numbers, quantized
from tests.training.test_module import assert_agree, outputs, plan_of, shaken

BOTH = {"weight_candidates": (2, 4, 8), "activation_candidates": (4, 8)}


def switched(module, bits):
    module.switch({name: bits for name, own in module.candidates().items() if bits in own})
    return module


def widths_in(proto, role):
    return {slot.format.bits for slot in plan_of(proto).of(role) if not slot.fixed}


@pytest.mark.parametrize(
    ("form", "weights", "activations"),
    [
        ("8 bits", 4, 4),
        ("4 bits", 8, 8),
        ("codebook", 2, 6),
        ("power of two", 3, 8),
        ("fixed outputs", 4, None),
        ("16 bits", 4, 8),
        ("embedding", 4, 4),
        ("subgraphs", 4, 4),
        ("onnxruntime", 5, 12),
        ("nncf", 4, 4),
    ],
)
def test_the_active_width_is_written_and_the_first_is_the_file(form, weights, activations, caplog):
    before, data = quantized(form)
    module = qc.to_torch(
        before, weight_candidates=[weights], activation_candidates=[activations] if activations else ()
    )
    own, untouched = module.widths(), numbers(qc.to_onnx(qc.to_torch(before)))
    assert numbers(qc.to_onnx(module)) == untouched

    roles = {name: slot.role for name, slot in module.plan.slots.items()}
    module.switch({name: weights if roles[name] == "weight" else activations for name in own})
    after = qc.to_onnx(module, data)
    assert_agree(module, after, data)
    assert weights in widths_in(after, "weight") and widths_in(after, "activation") == {activations or 8}
    assert sqnr(run(before, data)[0], run(after, data)[0]) > 3
    assert not [record for record in caplog.records if record.name == "qcompiler"]  # the target's rules hold

    module.switch(own)
    assert numbers(qc.to_onnx(module)) == untouched


def test_prepare_qat_fits_each_width_to_the_float_weights():
    data = data_for(cnn())
    module = qc.prepare_qat(cnn(), data, weight_candidates=(2, 4, 8))
    assert module.candidates() == dict.fromkeys(("w1", "w2", "w3", "w4", "w5"), (2, 4, 8))
    assert numbers(qc.to_onnx(module)) == numbers(quantized("8 bits")[0])
    weight = module.constant("w2").detach()
    found = [sqnr(weight, switched(module, bits).quantizer("w2")(weight).detach()) for bits in (2, 4, 8)]
    assert found[0] > 6 and found[1] > 18 and found[2] > 35
    module.switch({"w2": 2, "w3": 4})
    after = qc.to_onnx(module)
    assert [slot.format.bits for slot in plan_of(after).of("weight")] == [8, 2, 4, 8, 8]
    assert metadata.read(after).schedule is not None and qc.check(after, "ort-cpu") == []


def test_blocks_switch_among_blocks():
    build, options = FORMS["blocks"]
    data = data_for(build())
    formats = {"b": {"bits": [4, 8], "granularity": "block", "block_size": 32, "storage": [4, 8]}}
    npu = qc.Target(name="t", formats=formats, sets={"m": {"ops": "MatMul", "quantize": "weights", "weights": "b"}})
    module = switched(qc.prepare_qat(build(), data, target=npu, weight_candidates=[8], **options), 8)
    after = qc.to_onnx(module)
    assert {(slot.format.bits, slot.quantizer.block_size) for slot in plan_of(after).of("weight")} == {(8, 32)}
    assert sqnr(run(build(), data)[0], run(after, data)[0]) > sqnr(
        run(build(), data)[0], run(qc.to_onnx(switched(module, 4)), data)[0]
    )


def test_only_the_active_grid_trains_and_biases_follow_it():
    file, data = quantized("8 bits")
    module = switched(qc.to_torch(file, **BOTH), 4)
    outputs(module, data)[0].square().sum().backward()
    trains = {bits: each.log2_gain.grad is not None for bits, each in module.quantizer("w2").candidates.items()}
    assert trains == {"8": False, "2": False, "4": True}
    assert sorted(id(p) for group in module.parameter_groups().values() for p in group) == sorted(
        map(id, module.parameters())
    )
    after = qc.to_onnx(shaken(module, data), data)
    assert_agree(module, after, data)
    assert qc.check(after, "ort-cpu") == [] and metadata.read(after).schedule is None


def test_the_state_dict_holds_the_candidates_and_the_active_one(tmp_path):
    file, data = quantized("8 bits")
    trained = shaken(switched(qc.to_torch(file, **BOTH), 4), data)
    safetensors.torch.save_file(trained.state_dict(), tmp_path / "state")
    plain, alike = qc.to_torch(file), qc.to_torch(file, **BOTH)
    parameters = list(map(id, alike.parameters()))
    for fresh in (plain, alike):
        fresh.load_state_dict(safetensors.torch.load_file(tmp_path / "state"))
        assert (fresh.widths(), fresh.candidates()) == (trained.widths(), trained.candidates())
        assert numbers(qc.to_onnx(fresh)) == numbers(qc.to_onnx(trained))
        assert numbers(qc.to_onnx(switched(fresh, 2))) == numbers(qc.to_onnx(switched(copy.deepcopy(trained), 2)))
    assert list(map(id, alike.parameters())) == parameters and set(trained.widths().values()) == {4}
    alike.load_state_dict(qc.to_torch(file).state_dict())
    assert alike.candidates() == {} and numbers(qc.to_onnx(alike)) == numbers(file)
    state = trained.state_dict() | {"quantizers.w2._extra_state": torch.tensor(7)}
    with pytest.raises(qc.ConfigError, match="active width, 7"):
        plain.load_state_dict(state)


def test_what_the_target_fixes_or_cannot_read_keeps_its_width():
    module = qc.prepare_qat(cnn(), data_for(cnn()), target="imx500", activation_candidates=[16])
    assert "c3" in module.candidates() and "r2" not in module.candidates()  # an Add reads 16 bits, a Conv does not
    assert qc.check(qc.to_onnx(switched(module, 16)), "imx500") == []
    module = qc.to_torch(quantized("fixed outputs")[0], activation_candidates=[16])
    fixed = {slot.tensor for slot in module.plan.of("activation") if slot.fixed}
    assert fixed and module.candidates() and fixed.isdisjoint(module.candidates())


def test_the_bias_of_a_dead_channel_is_never_cut_off():
    weight = np.array([[1, 1e-12], [-1, 1e-12]], np.float32)
    before = model("g (float[N,2] x) => (float[N,2] y) { y = Gemm(x, w, b) }", w=weight, b=np.float32([0, 3]))
    data = data_for(before)
    options = {"target": "litert", "weight_bits": 4, "weight_candidates": [8], "activation_candidates": [16]}
    module = switched(qc.prepare_qat(before, data, **options), 8)
    assert module.widths()["w"] == 8
    np.testing.assert_allclose(run(qc.to_onnx(module), data)[0][:, 1], 3, atol=0.1)
    with pytest.raises(qc.ConfigError, match="'b' does not fit an int32"):
        switched(module, 16)
    assert set(module.widths().values()) == {8}


def test_wrong_widths_are_refused_and_change_nothing():
    file = quantized("8 bits")[0]
    with pytest.raises(qc.ConfigError, match=r"no weights can have 3 bits on target 'ort-cpu'\. Choose among 2, 4, 8"):
        qc.to_torch(file, weight_candidates=(3, 4))
    with pytest.raises(qc.ConfigError, match=r"'activation_candidates\[0\]'"):
        qc.to_torch(file, activation_candidates=[32])
    with pytest.raises(qc.ConfigError, match="None has a grid that trains"):
        qc.to_torch(cnn(), weight_candidates=[4])
    module = qc.to_torch(file, **BOTH)
    first, second = next(tied for tied in module.plan.ties("activation").values() if len(tied) > 1)[:2]
    for widths, message in [
        ({"w1": 4, "w2": 6}, r"'w2' has no width 6. Choose among \[2, 4, 8\]"),
        ({"w1": 4, "b2": 4}, "'b2' has one width only"),
        ({"w1": 4, "w22": 4}, "Did you mean 'w2'"),
        ({first.tensor: 4, second.tensor: 8}, "share a quantizer"),
        (4, "a width for each tensor"),
    ]:
        with pytest.raises(qc.ConfigError, match=message):
            module.switch(widths)
        assert set(module.widths().values()) == {8}
    module.switch({first.tensor: np.int64(4)})
    assert module.widths()[second.tensor] == 4
