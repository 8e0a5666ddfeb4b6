"""Sets that choose nodes by the module or layer that they came from."""

import numpy as np
import onnx
import pytest

import qcompiler as qc
from qcompiler.frontends.naming import set_scope
from qcompiler.ir import serialize
from qcompiler.ir.model import Model
from qcompiler.targets.publishing import as_toml
from tests.targets.networks import File, compiled, descriptor, modular

FORMATS = {
    "a": {"bits": 8, "method": "uniform", "sign": "unsigned"},
    "wide": {"bits": 16},
    "w": {"bits": 8, "granularity": "channel"},
    "w4": {"bits": 4, "granularity": "channel", "storage": 4},
}
SETS = {
    "layer": {"ops": ["Conv", "Gemm"], "weights": "w", "activations": "a"},
    "unit": {"ops": "Sigmoid", "activations": "a", "fixed_outputs": {"scale": 1 / 256, "zero_point": 1}},
    "product": {"ops": "Mul", "activations": "a"},
}


def target(fusions=None, **sets):
    return qc.Target(name="t", formats=FORMATS, sets={**sets, **SETS}, fusions=fusions or {})


def placed(npu, before=None):
    result = compiled(before or modular(), npu)
    assert result.report.violations == () and qc.check(result.model, npu) == []
    return File(result.model), result


def weight_types(proto):
    file = File(proto)
    return [file.integers(node).dtype.name for node in file.nodes if node.op_type in ("Conv", "Gemm")]


@pytest.mark.parametrize(
    ("chooser", "narrow"),
    [
        ({"module": "Gate"}, {1}),
        ({"module": "torch.nn.conv2D"}, {0, 1, 2}),
        ({"scope": "body.1"}, {1}),
        ({"scope": ["stem", "body.10"]}, {0, 2}),
        ({"scope": "body", "module": "Head"}, {2}),
        ({"scope": "body", "ops": "Conv", "activations": "a"}, {1, 2}),
        ({"scope": "body", "ops": "Mul", "activations": "a"}, set()),
        ({"scope": "body", "when": "depthwise"}, set()),
    ],
)
def test_which_nodes_a_set_holds(chooser, narrow):
    _, result = placed(target(own={**chooser, "weights": "w4"}))
    assert weight_types(result.model) == ["int4" if index in narrow else "int8" for index in range(3)]


def test_what_a_set_leaves_out_comes_from_the_set_under_it():
    file, result = placed(target(own={"module": "Gate", "weights": "w4"}))
    assert file.after(file.node("Sigmoid")) == (1 / 256, 1)
    file, result = placed(target(own={"module": "Gate", "activations": "wide"}))
    assert weight_types(result.model) == ["int8"] * 3
    types = [file.after(file.node(op, n))[1].dtype for op, n in (("Conv", 0), ("Conv", 1), ("Sigmoid", 0), ("Conv", 2))]
    assert types == [np.uint8, np.int16, np.int16, np.uint8]
    assert {each.rule for each in qc.check(result.model, target())} == {"activation_format"}


def test_a_fixed_output_that_the_new_format_lacks_is_dropped():
    signed = {"s": {"bits": 8}}
    npu = qc.Target(name="t", formats=FORMATS | signed, sets={**SETS, "own": {"module": "Gate", "activations": "s"}})
    file, _ = placed(npu)
    assert file.after(file.node("Sigmoid"))[1] == 0


def test_later_sets_are_laid_over_earlier_ones():
    _, result = placed(target(body={"scope": "body", "weights": "w4"}, head={"module": "Head", "weights": "w"}))
    assert weight_types(result.model) == ["int8", "int4", "int8"]


@pytest.mark.parametrize(("ops", "quantized"), [({}, False), ({"ops": "*"}, True), ({"ops": "Tanh"}, True)])
def test_an_op_in_no_other_set_must_be_named(ops, quantized):
    file, _ = placed(target(own={"module": "Head", "activations": "a", **ops}))
    assert (file.after(file.node("Tanh")) is not None) == quantized


def test_a_pattern_may_name_such_a_set_or_the_one_under_it():
    npu = target({"f": {"pattern": ["layer", "gate"]}}, gate={"module": "Gate"})
    file, _ = placed(npu)
    assert [file.after(file.node("Conv", index)) is None for index in range(3)] == [False, True, False]


def test_check_holds_a_file_to_the_set():
    found = qc.check(placed(target())[1].model, target(own={"module": "Gate", "weights": "w4"}))
    assert [(each.node, each.rule) for each in found] == [("squeeze", "weight_format")]


def test_a_set_that_holds_nothing_is_noted():
    notes = placed(target(own={"module": "Gates"}, used={"scope": "stem"}))[1].report.notes
    (note,) = (each for each in notes if "holds no node" in each)
    assert "'own'" in note and "'Gate'" in note
    bare = modular()
    for node in bare.graph.node:
        set_scope(node, "")
    assert any("records no scopes" in each for each in placed(target(own={"scope": "stem"}), bare)[1].report.notes)


def test_such_sets_are_printed_and_refused_when_wrong(tmp_path):
    npu = target(own={"module": "Gate", "scope": "body", "weights": "w4"})
    assert weight_types(placed(descriptor(tmp_path, as_toml(npu)))[1].model) == ["int8", "int4", "int8"]
    for members, message in [
        ({"weights": "w4"}, "give it 'ops', 'module' or 'scope'"),
        ({"module": "nn."}, "name of a PyTorch module's or Keras layer's class"),
        ({"scope": ""}, "at least 1 character"),
        ({"scope": "body", "quantize": "both"}, "name their formats"),
    ]:
        with pytest.raises(qc.ConfigError, match=message):
            target(own=members)


def test_a_torch_model_has_its_classes_whoever_exports_it():
    import torch

    class Bottleneck(torch.nn.Sequential):
        pass

    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(8, 8), Bottleneck(torch.nn.Linear(8, 4))).eval()
    x = np.random.default_rng(0).normal(size=(32, 8)).astype(np.float32)
    theirs = torch.onnx.export(net, (torch.from_numpy(x[:1]),), dynamo=True, verbose=False).model_proto
    for source in (net, theirs):
        result = qc.quantize(source, x, target=target(own={"module": "Bottleneck", "weights": "w4"}), effort="fast")
        assert weight_types(result.model) == ["int8", "int4"] and result.report.violations == ()
        layers = serialize.read(Model.from_proto(result.model)).nodes("Gemm")
        assert [node.modules for node in layers] == [("Linear",), ("Bottleneck", "Linear")]
        onnx.checker.check_model(result.model)
