"""Fused patterns whose inner tensors have a format of their own."""

import numpy as np
import pytest

import qcompiler as qc
from qcompiler.qdq import metadata
from tests.graphs import model, samples
from tests.targets.networks import NETWORKS, File, compiled, descriptor

FORMATS = {
    "a": {"bits": 8, "method": "uniform", "sign": "unsigned"},
    "w": {"bits": 8, "granularity": "channel"},
    "wide": {"bits": 16},
    "plain": {"bits": 8},
}


def target(conv=None, runtime=None, **fusion):
    sets = {
        "layer": {"ops": ["Conv", "MatMul"], "weights": "w", "input_bits": 8, **(conv or {})},
        "sum": {"ops": "Add", "input_bits": 8},
        "curve": {"ops": ["Tanh", "Relu"], "input_bits": 8},
    }
    fusions = {"f": {"pattern": ["layer", "curve"], **fusion}, "g": {"pattern": ["layer", "sum", "curve"], **fusion}}
    return qc.Target(
        name="t", formats=FORMATS, defaults={"activations": "a"}, sets=sets, fusions=fusions, runtime=runtime or {}
    )


def chain(curve="Tanh"):
    return model(
        f"""g (float[N,4,4,4] x) => (float[N,4,4,4] y) {{
            s = Conv(x, u)  c = Conv(s, w)  m = {curve}(c)  y = Conv(m, v) }}""",
        u=(4, 4, 1, 1), w=(4, 4, 1, 1), v=(4, 4, 1, 1),
    )  # fmt: skip


def types(before, npu, **options):
    """Of each quantized tensor, in a file that conforms."""
    result = compiled(before, npu, **options)
    assert result.report.violations == ()
    file = File(result.model)
    nodes = (node for node in file.nodes if node.op_type == "QuantizeLinear")
    return {node.input[0].removesuffix("_float"): file.parameters(node)[1].dtype.name for node in nodes}


def test_only_the_inner_tensor_has_the_format_and_the_chain_is_one_step():
    assert types(chain(), target(inside="wide")) == {**dict.fromkeys("xsmy", "uint8"), "c": "int16"}
    result = compiled(chain(), target(inside="wide"))
    assert result.report.schedule.tensors == (("x", "s"), ("s", "m"), ("m", "y"))
    metadata.remove(result.model)
    assert qc.inspect(result.model, target=target(inside="wide")).schedule.steps == result.report.schedule.steps


def test_each_step_has_one_but_a_layer_and_its_bias_are_one_step():
    before = model(
        "g (float[N,3,4] x) => (float[N,3,4] y) { p = MatMul(x, w)  b = Add(p, k)  s = Add(b, x)  y = Tanh(s) }",
        w=(4, 4),
        k=4,
    )
    assert types(before, target(inside="wide")) == {"x": "uint8", "b": "int16", "s": "int16", "y": "uint8"}


@pytest.mark.parametrize(
    "npu",
    [
        target(conv={"quantize": "inputs"}, inside="wide"),
        target(
            runtime={"clamps_in_kernels": False, "mixed_widths": False}, conv={"activations": "plain"}, inside="wide"
        ),
        target(inside="wide", quantize_inside=True),
    ],
)
def test_nothing_else_in_the_descriptor_takes_it_away(npu):
    assert types(chain("Relu"), npu)["c"] == "int16"


def test_options_choose_among_its_widths_and_a_range_is_the_outputs():
    npu = target(conv={"activations": ["a", "wide"], "input_bits": [8, 16]}, inside=["plain", "wide"])
    assert types(chain(), npu)["c"] == "int8"
    assert types(chain(), npu, activation_bits=16)["c"] == "int16"
    rules = [{"select": {"op": "Tanh"}, "activation_range": (0, 0.255)}]
    file = File(compiled(chain(), npu, rules=rules).model)
    assert file.after(file.node("Tanh"))[0] == pytest.approx(0.001) and file.after(file.node("Conv", 1))[0] > 0.01


def test_a_chain_in_float_has_none_unless_quantizers_surround_it():
    npu = target(inside="wide")
    assert types(chain(), npu, activation_bits="float") == {}
    assert "c" not in types(chain(), npu, rules=[{"select": {"name": ["s", "m"]}, "activation_bits": "float"}])
    assert types(chain(), npu, rules=[{"select": {"name": "m"}, "activation_bits": "float"}])["c"] == "int16"


@pytest.mark.parametrize(
    ("made", "held", "rule", "text"),
    [
        ({"quantize_inside": True}, {"inside": "wide"}, "activation_format", "'c' is uint8, not int16"),
        ({}, {"inside": "wide"}, "fusion", "has no quantizer, and must be int16"),
        ({"inside": "plain"}, {}, "fusion", "keeps it from fusing"),
    ],
)
def test_check(made, held, rule, text):
    found = qc.check(compiled(chain(), target(**made)).model, target(**held))
    assert [text in each.message for each in found if each.rule == rule] == [True]


@pytest.mark.parametrize("name", ["residual", "gated"])
def test_every_pass_and_retraining_keep_it(name, tmp_path):
    patterns = "".join(f'fusions.{key}.inside = "inner"\n' for key in qc.targets.load("pot").fusions)
    npu = descriptor(tmp_path, f'extends = "pot"\nformats.inner = {{ bits = 16, method = "power_of_two" }}\n{patterns}')
    before = NETWORKS[name]()
    result = qc.quantize(before, samples(before, 32), target=npu)
    assert result.report.violations == () and result.report.sqnr_db > 20
    again = qc.to_onnx(qc.to_torch(result.model))
    assert qc.check(again, npu) == [] and File(again).after(File(again).node("Conv"))[1].dtype == np.int16


@pytest.mark.parametrize(
    ("inside", "runtime", "message"),
    [
        ("wid", {}, "'fusions.f.inside': no format 'wid'. Did you mean 'wide'"),
        ("w", {}, "'w' must be per tensor"),
        ("wide", {"max_opset": 19}, "need a later opset"),
    ],
)
def test_a_wrong_format_is_refused(inside, runtime, message):
    with pytest.raises(qc.ConfigError, match=message):
        target(inside=inside, runtime=runtime)
