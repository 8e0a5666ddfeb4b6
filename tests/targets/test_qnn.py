"""`qnn-htp` results on Qualcomm's simulator."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import qcompiler as qc
from qcompiler.extras import lacking
from qcompiler.ir.model import Model
from qcompiler.runtime.adapters.qnn import Htp, chip_options
from tests.conftest import unavailable
from tests.graphs import model, op_types, positive, run, samples, sqnr
from tests.targets.networks import NETWORKS, File, attention, branches, compiled, gated, ints, residual


@pytest.fixture(autouse=True)
def simulator():
    if needed := lacking("qnn"):
        unavailable(f"needs {needed}")


def on_npu(before, after, chip=None, feeds=None):
    """The SQNR of a result that the NPU takes whole."""
    npu, feeds = Htp(Model.from_proto(after), chip), feeds or samples(before, 3, seed=5)
    placement = npu.placement(feeds)
    assert (placement.partitions, placement.cpu_ops) == (1, {})
    return sqnr(run(before, feeds)[0], npu.run(feeds)[0])


def test_a_chip_goes_by_its_part_number_or_its_version():
    assert chip_options("SM8650") == chip_options("v75") == chip_options(None) == {"soc_model": "57", "htp_arch": "75"}
    assert chip_options("v73") == {"soc_model": "43", "htp_arch": "73"}
    with pytest.raises(qc.ConfigError, match=r"no Qualcomm chip 'v1'.*sm8650.*v75"):
        chip_options("v1")


@pytest.mark.parametrize("chip", ["v68", "v69", "v73", "v75", "v79", "v81"])
def test_each_chip_takes_a_cnn_whole(chip):
    assert on_npu(residual(), compiled(residual(), "qnn-htp").model, chip) > 30


@pytest.mark.parametrize(("bits", "db"), [(8, 30), (16, 36)])
@pytest.mark.parametrize("name", NETWORKS)
def test_the_npu_gives_the_models_answers(name, bits, db):
    before = NETWORKS[name]()
    assert on_npu(before, compiled(before, "qnn-htp", activation_bits=bits).model) > db


@pytest.mark.parametrize("activations", [8, 16])
@pytest.mark.parametrize("weights", [8, 4])
@pytest.mark.parametrize(("network", "op"), [(residual, "Gemm"), (attention, "MatMul"), (gated, "ConvTranspose")])
def test_weights_have_a_scale_for_each_channel(network, op, weights, activations):
    result = compiled(before := network(), "qnn-htp", weight_bits=weights, activation_bits=activations)
    file = File(result.model)
    assert file.integers(file.node(op)).dtype.name == f"int{weights}" and file.before(file.node(op), 1)[0].ndim == 1
    assert result.report.violations == () and "Cast" not in op_types(result.model)
    assert on_npu(result.model, result.model, feeds=samples(before, 1)) > 30


@pytest.mark.parametrize(
    ("network", "name"), [(residual, "c2"), (residual, "s"), (branches, "g"), (gated, "shifted"), (attention, "s")]
)
@pytest.mark.parametrize(("most", "own"), [(8, 16), (16, 8)])
def test_widths_are_converted_between_kernels(network, name, most, own):
    rules = [{"select": {"name": name}, "activation_bits": own}]
    result = compiled(before := network(), "qnn-htp", activation_bits=most, rules=rules)
    assert result.report.violations == () and "Identity" not in op_types(result.model)
    assert on_npu(before, result.model, "v73") > 30


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize(
    ("op", "opset"),
    [
        ("LayerNormalization(c, gain, offset)", 17),
        ("InstanceNormalization(c, gain, offset)", 17),
        ("PRelu(c, slope)", 17),
        ("Pow(c, two)", 17),
        ("HardSwish(c)", 14),
    ],
)
def test_norms_slopes_and_powers_are_integers(op, opset, bits):
    known = {"gain": positive(8), "offset": 8, "slope": positive(8, 1, 1) / 4, "two": 2.0}
    text = f"g (float[N,8,8,8] x) => (float[N,8,8,8] y) {{ c = Conv(x, w)\n y = {op} }}"
    before = model(text, opset, w=(8, 8, 1, 1), **{name: each for name, each in known.items() if name in op})
    result = compiled(before, "qnn-htp", activation_bits=bits)
    file = File(result.model)
    node = file.node(op.partition("(")[0])
    assert [file.integers(node, i).dtype.name for i in range(1, len(node.input))] == ["uint8", "int32"][: op.count(",")]
    assert file.after(node) is not None and result.report.violations == ()
    assert on_npu(before, result.model, "v68") > 25


def test_a_batch_norm_that_cannot_be_folded_is_integer():
    text = """g (float[N,8,4,4] x) => (float[N,8,4,4] y) {
        a = BatchNormalization(x, v, b, b, v)
        c = Conv<pads=[1,1,1,1]>(a, w)
        r = Relu(c)
        y = BatchNormalization(r, v, b, b, v)
    }"""
    result = compiled(before := model(text, w=(8, 8, 3, 3), v=positive(8), b=8), "qnn-htp")
    file = File(result.model)
    assert file.before(file.node("BatchNormalization"), 1) is not None
    assert op_types(result.model).count("Conv") == 2
    assert on_npu(before, result.model) > 28


def test_a_padding_value_is_not_clipped_to_its_inputs_range():
    text = "g (float[N,4,4,4] x) => (float[N,4,5,5] y) { c = Conv(x, w)\n r = Relu(c)\n y = Pad(r, pads, fill) }"
    before = model(text, w=(4, 4, 1, 1), pads=ints(0, 0, 1, 1, 0, 0, 0, 0), fill=-1.5)
    for bits in (8, 16):
        result = compiled(before, "qnn-htp", activation_bits=bits)
        assert on_npu(before, result.model) > 35 and result.report.violations == ()


@pytest.mark.parametrize("bits", [8, 16])
def test_a_masked_encoder_is_one_partition(bits):
    text = """g (int64[1,8] ids, int64[1,8] mask) => (float[1,8,64] y) {
        e = Gather(table, ids)
        n = LayerNormalization(e, gain, offset)
        kept = Cast<to=9>(mask)
        keys = GatherND(kept, positions)
        shut = Where(keys, zero, lowest)
        q = MatMul(n, w)
        t = Transpose<perm=[0,2,1]>(n)
        s = MatMul(q, t)
        masked = Add(s, shut)
        a = Softmax(masked)
        y = MatMul(a, n)
    }"""
    positions = np.stack([np.zeros(8, np.int64), np.arange(8)], -1).reshape(1, 1, 8, 2)
    before = model(
        text, table=(64, 64), gain=positive(64) / 3, offset=64, w=(64, 64), positions=positions, zero=0.0, lowest=-3e38
    )
    ids = np.random.default_rng(0).integers(0, 64, (32, 8))
    data = {"ids": ids, "mask": (np.arange(8) < 3 + ids[:, :1] % 6).astype(np.int64)}
    result = qc.quantize(before, data, target="qnn-htp", activation_bits=bits, effort="fast")
    assert result.report.violations == ()
    assert on_npu(before, result.model, feeds={name: values[:1] for name, values in data.items()}) > 25


def test_what_is_left_to_the_cpu_is_counted():
    text = "g (float[N,4] x) => (float[N,4] y) { a = Gemm(x, w1)\n h = Hardmax(a)\n y = Gemm(h, w2) }"
    before = model(text, w1=(4, 4), w2=(4, 4))
    placement = Htp(Model.from_proto(compiled(before, "qnn-htp").model)).placement(samples(before, 1))
    assert placement.partitions == 2 and placement.cpu_ops["Hardmax"] == 1


def test_the_simulator_prints_nothing(tmp_path):
    onnx.save(compiled(residual(), "qnn-htp").model, tmp_path / "m.onnx")
    code = """import numpy, onnx
from qcompiler.ir.model import Model
from qcompiler.runtime.adapters.qnn import Htp
print(Htp(Model.from_proto(onnx.load("m.onnx"))).run({"x": numpy.ones((2, 3, 8, 8), "f")})[0].shape)"""
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("(2, 10)\n", "")
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]
