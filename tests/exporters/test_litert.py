"""What is in a .tflite file: its layouts, kernels, integers and interface."""

import os
import re
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from onnxruntime import quantization

import qcompiler as qc
from qcompiler.runtime.adapters.litert import LiteRt
from qcompiler.runtime.adapters.micro import Micro
from tests.exporters.cases import INTEGER, after_conv, case, floats, ints
from tests.exporters.tflite import assert_as_onnx, ops, parsed, quantized, sample, typed, versioned_ops, written
from tests.graphs import constants, model, op_types, positive, run, samples, sqnr
from tests.networks import residual
from tests.random_graphs import random_model

SEEDS = int(os.environ.get("QCOMPILER_SEEDS", 24))


def export(proto, io="float"):
    return written(proto, sample(proto), io)


def checked(proto, io="float", steps=1):
    file = export(proto, io)
    assert_as_onnx(proto, sample(proto), file, steps=steps)
    return file


def mobile():
    """A stem, a squeeze-and-excite block with HardSwish, and a classifier."""
    return model(
        """g (float[N,3,16,16] x) => (float[N,10] y) {
        a = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w1, b1)
        h = HardSwish(a)
        d = Conv<group=8, pads=[1,1,1,1]>(h, w2)
        r = Clip(d, zero, six)
        m = GlobalAveragePool(r)
        e = Conv(m, w3)
        g = HardSigmoid(e)
        s = Mul(r, g)
        t = Add(s, h)
        p = GlobalAveragePool(t)
        f = Flatten(p)
        l = Gemm(f, w4)
        y = Softmax(l) }""",
        w1=(8, 3, 3, 3), b1=8, w2=(8, 1, 3, 3), w3=(8, 8, 1, 1), w4=(8, 10), zero=0.0, six=6.0,
    )  # fmt: skip


def stored(content, dtype):
    """The file's constants of that type, each with its tensor."""
    file, code = parsed(content), getattr(schema.TensorType, np.dtype(dtype).name.upper())
    held = (tensor for tensor in file.subgraphs[0].tensors if tensor.buffer and tensor.type == code)
    return [(file.buffers[tensor.buffer].data.view(dtype).reshape(tensor.shape), tensor) for tensor in held]


@pytest.mark.parametrize("seed", [s for s in range(SEEDS) if not {"If", "Loop"} & set(op_types(random_model(s)))])
def test_random_graphs(seed):
    proto = random_model(seed)
    checked(proto)
    qdq, feeds = quantized(proto, ("litert", "litert", "ort-cpu")[seed % 3]), sample(proto)
    for want, got in zip(run(qdq, feeds), LiteRt(written(qdq, feeds)).run(feeds), strict=True):
        assert sqnr(want, got) > 25


def test_an_image_network_has_no_transpose_and_its_activations_are_fused():
    file = checked(quantized(residual()), "int8")
    assert ops(file.content) == ["CONV_2D", "CONV_2D", "CONV_2D", "ADD", "MAX_POOL_2D", "RESHAPE", "FULLY_CONNECTED"]
    assert (file.inputs[0].shape, file.inputs[0].channels_last) == ((1, 8, 8, 3), True)


def test_a_float_model_is_float_with_its_batch_norm_folded():
    text = "n = BatchNormalization(c, g, b, m, v)\n y = Relu(n)"
    file = checked(after_conv(text, g=4, b=4, m=4, v=positive(4)))
    assert versioned_ops(file.content) == [("CONV_2D", 1)]
    assert file.outputs[0].channels_last


def test_a_channels_last_model_keeps_its_interface():
    text = "t = Transpose<perm=[0,3,1,2]>(x)\n c = Conv(t, w)\n y = Transpose<perm=[0,2,3,1]>(c)"
    file = checked(case(text, (1, 5, 5, 5), w=(5, 5, 1, 1)))
    assert ops(file.content) == ["CONV_2D"]
    assert not file.inputs[0].channels_last and not file.outputs[0].channels_last


def test_a_detection_head_needs_no_transpose():
    text = """p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c)
        a = Reshape(c, flat)  b = Reshape(p, flat)  j = Concat<axis=2>(a, b)
        r = Reshape(j, bins)  t = Transpose<perm=[0,2,1,3]>(r)  s = Softmax<axis=1>(t)  d = Conv(s, w)
        y = Reshape(d, boxes)"""
    proto = after_conv(text, flat=ints(1, 4, -1), bins=ints(1, 2, 2, -1), w=(1, 2, 1, 1), boxes=ints(1, 2, -1))
    assert "TRANSPOSE" not in ops(checked(proto).content)


def test_each_input_gets_the_layout_that_suits_it():
    proto = model(
        """g (float[1,3,4,5] a, float[1,3,4,5] b, float[1,6,7] c) => (y, z) {
        s = Add(a, b)  y = Conv(s, w)  z = MatMul(c, v) }""",
        w=(2, 3, 1, 1), v=(7, 2),
    )  # fmt: skip
    file = checked(proto)
    assert [end.channels_last for end in file.inputs] == [True, True, False]
    assert "TRANSPOSE" not in ops(file.content)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("conv same", [("CONV_2D", 3)]),
        ("conv strided", [("PAD", 2), ("CONV_2D", 3)]),
        ("conv grouped", [("CONV_2D", 6)]),
        ("deconv same", [("TRANSPOSE_CONV", 3)]),
        ("matmul with bias", [("FULLY_CONNECTED", 5)]),
        ("average pool whole", [("CONV_2D", 3), ("MEAN", 2)]),
        ("pixel shuffle", [("CONV_2D", 3), ("DEPTH_TO_SPACE", 2)]),
        ("linear half_pixel", [("CONV_2D", 3), ("RESIZE_BILINEAR", 3)]),
    ],
)
def test_ops_and_their_versions(name, expected):
    assert versioned_ops(export(quantized(INTEGER[name]), "int8").content) == expected


def test_the_integers_and_scales_are_the_qdq_files():
    proto = quantized(INTEGER["conv same"])
    content, given = export(proto, "int8").content, constants(proto)
    ((weights, tensor),), ((bias, _),) = stored(content, np.int8), stored(content, np.int32)
    np.testing.assert_array_equal(weights, given["w_q"].transpose(0, 2, 3, 1))
    np.testing.assert_array_equal(tensor.quantization.scale, given["w_s"])
    np.testing.assert_array_equal(bias, given["b_q"])
    assert (content.index(weights.tobytes()) % 16, content.index(bias.tobytes()) % 16) == (0, 0)


@pytest.mark.parametrize(("io", "dtype"), [("float", np.float32), ("int8", np.int8), ("uint8", np.uint8)])
def test_the_signature_has_the_sources_names(io, dtype):
    proto = model("g (float[N,4] b, float[N,4] a) => (z, y) { z = Add(a, b)  y = MatMul(z, w) }", w=(4, 3))
    for node in proto.graph.node:
        node.input[:] = ["<é>\n" if name == "a" else name for name in node.input]
    proto.graph.input[1].name = "<é>\n"
    proto, feeds = quantized(proto), sample(proto)
    file = checked(proto, io)
    runner = Interpreter(model_content=file.content).get_signature_runner("serving_default")
    got = runner(**{end.name: end.encoded(feeds[end.name]) for end in file.inputs})
    assert {name: array.dtype for name, array in got.items()} == {"z": dtype, "y": dtype}
    np.testing.assert_array_equal(file.outputs[1].decoded(got["y"]), LiteRt(file).run(feeds)[1])


def test_an_end_with_no_grid_cannot_be_integer():
    with pytest.raises(qc.ConfigError, match=r"input 'x' is not quantized, so it cannot be int8\. Use --io float"):
        export(residual(), "int8")


def test_outputs_may_repeat_an_input_or_each_other():
    checked(model("g (float[1,4] x) => (x, y, z) { y = Relu(x)  z = Identity(y) }"))


def test_4_bit_weights_are_packed():
    proto = quantized(mobile(), weight_bits=4)
    file = checked(proto, "int8")
    assert {("CONV_2D", 7), ("DEPTHWISE_CONV_2D", 7), ("FULLY_CONNECTED", 10)} <= set(versioned_ops(file.content))
    assert not file.float_ops
    small = written(proto, sample(proto), "int8", for_micro=True)
    assert not stored(small.content, np.int8)[2:]  # those two are HardSigmoid's numbers
    assert_as_onnx(proto, sample(proto), small, Micro)


def test_weights_alone_stay_integers_in_the_file():
    file = checked(quantized(residual(), "litert", activation_bits="float"))
    assert len(stored(file.content, np.int8)) == 4
    assert file.float_ops["CONV_2D"] == 3


def test_narrow_activations_keep_their_ends():
    proto = quantized(residual(), "ort-cpu", activation_bits=4)
    feeds = {"x": 5 * sample(proto)["x"]}
    assert sqnr(run(proto, feeds)[0], LiteRt(written(proto, feeds)).run(feeds)[0]) > 40


@pytest.mark.parametrize(
    "options",
    [
        {"activation_type": "QInt8", "per_channel": True},
        {"activation_type": "QUInt8", "per_channel": False},
        {"activation_type": "QInt16", "per_channel": True, "extra_options": {"ActivationSymmetric": True}},
    ],
)
def test_onnx_runtimes_files(options, tmp_path):
    class Reader:
        rows = iter(samples(residual(), 8)["x"])

        def get_next(self):
            return next(({"x": row[None]} for row in self.rows), None)

    options = options | {"activation_type": quantization.QuantType[options["activation_type"]]}
    quantization.quantize_static(residual(), tmp_path / "theirs.onnx", Reader(), **options)
    assert not checked(onnx.load(tmp_path / "theirs.onnx"), "int8", steps=2).float_ops


def test_integer_ends_keep_their_type():
    proto = model(
        """g (uint8[1,4] x) => (uint8[1,4] y) {
        r = DequantizeLinear(x, s, z)  a = Add(r, r)  y = QuantizeLinear(a, t, z) }""",
        s=0.5, t=1.0, z=np.uint8(7),
    )  # fmt: skip
    feeds = {"x": np.array([[0, 7, 100, 255]], np.uint8)}
    file = written(proto, feeds)
    assert not file.float_ops
    np.testing.assert_array_equal(LiteRt(file).run(feeds)[0], feeds["x"])


def test_a_dynamic_input_takes_the_hybrid_kernel():
    text = """q, s, z = DynamicQuantizeLinear(x)  r = DequantizeLinear(q, s, z)
        v = DequantizeLinear(w, t)  y = MatMul(r, v)"""
    weights = np.random.default_rng(0).integers(-127, 128, (16, 3), np.int8)
    proto = case(text, (1, 16), w=weights, t=floats(0.1, 0.2, 0.3))
    file, feeds = export(proto), sample(proto)
    assert versioned_ops(file.content) == [("FULLY_CONNECTED", 12)]
    assert sqnr(run(proto, feeds)[0], LiteRt(file).run(feeds)[0]) > 35


@pytest.mark.parametrize("bits", [8, 4])
def test_a_transformers_residual_stream_stays_in_float_behind_hybrid_kernels(bits):
    text = """a = MatMul(x, up)  g = Gelu(a)  m = MatMul(g, down)  d = Add(m, bias)  s = Add(d, x)
        y = LayerNormalization(s, gain)"""
    source = case(text, (1, 5, 16), up=(16, 32), down=(32, 16), bias=16, gain=16)
    proto, feeds = quantized(source, "litert", weight_bits=bits), sample(source)
    assert {node.input[0] for node in proto.graph.node if node.op_type == "QuantizeLinear"} == {"x", "a", "g"}
    file = written(proto, feeds)
    assert [op for op in versioned_ops(file.content) if op[0] == "FULLY_CONNECTED"][1] == ("FULLY_CONNECTED", 12)
    assert sqnr(run(proto, feeds)[0], LiteRt(file).run(feeds)[0]) > 40


def between_grids(op, before, after, dtypes=(np.int8, np.int8), **more):
    text = f"""a = QuantizeLinear(x, s, z)  r = DequantizeLinear(a, s, z)  {op}
        b = QuantizeLinear(m, t, u)  y = DequantizeLinear(b, t, u)"""
    return case(text, (1, 16), s=before, t=after, z=dtypes[0](0), u=dtypes[1](0), **more)


@pytest.mark.parametrize(("step", "floats"), [(1 / 255, {}), (1e-3, {"LOGISTIC": 1})])
def test_a_kernels_fixed_grid_stands_in_only_for_a_similar_one(step, floats):
    assert checked(between_grids("m = Sigmoid(r)", 0.1, step), "int8").float_ops == floats


@pytest.mark.parametrize("dtypes", [(np.int8, np.int16), (np.int16, np.int8)])
def test_an_op_between_two_widths_takes_the_wider(dtypes):
    steps = [0.03 if dtype == np.int8 else 2e-4 for dtype in dtypes]
    weights = np.random.default_rng(0).integers(-127, 128, (16, 3), np.int8)
    proto = between_grids("v = DequantizeLinear(w, k)  m = MatMul(r, v)", *steps, dtypes, w=weights, k=3e-3)
    assert ("FULLY_CONNECTED", 7) in versioned_ops(checked(proto, "int8").content)


def test_a_bias_that_overflows_the_sums_leaves_its_layer_in_float():
    weights = np.ones((16, 3), np.int8)
    proto = between_grids(
        "v = DequantizeLinear(w, k)  m = Gemm(r, v, c)", 0.03, 1.0, w=weights, k=1e-8, c=floats(9, 0, 5)
    )
    assert checked(proto).float_ops == {"FULLY_CONNECTED": 1}


@pytest.mark.parametrize(
    ("proto", "message"),
    [
        (between_grids("m = Relu(r)", 0.1, 0.1, (np.uint16, np.int8)), "quantizer of 'x'.*no zero point"),
        (
            case(
                "v = DequantizeLinear<axis=0, block_size=16>(w, s)\n [dense] y = MatMul(x, v)",
                (1, 32),
                w=np.ones((32, 2), ml_dtypes.int4),
                s=positive(2, 2),
            ),
            "node 'dense'.*blocks.*--target litert",
        ),
    ],
)
def test_grids_that_litert_lacks_are_refused(proto, message):
    with pytest.raises(qc.ModelError, match=message):
        export(proto)


def test_half_precision_is_written_as_float32():
    proto = typed(model("g (float16[1,4] x) => (y) { y = Add(x, k) }", k=np.float16([1, 2, 3, 4])))
    file, feeds = export(proto), sample(proto)
    assert file.outputs[0].dtype == "float32"
    np.testing.assert_array_equal(LiteRt(file).run(feeds)[0], run(proto, feeds)[0])


def test_the_microcontroller_interpreter_gives_its_arena_and_its_reasons():
    proto = quantized(mobile())
    file = export(proto, "int8")
    assert_as_onnx(proto, sample(proto), file, Micro)
    assert 16 * 16 * 3 < Micro(file).placement(sample(proto)).arena_bytes < 16_000
    with pytest.raises(qc.ModelError, match=r"Microcontrollers cannot load the model: .*TILE"):
        Micro(export(after_conv("y = Tile(c, r)", r=ints(1, 2, 1, 1))))


@pytest.mark.parametrize("network", [mobile, residual])
def test_vela_leaves_nothing_to_the_cpu(network, tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(export(quantized(network()), "int8").content)
    command = [sys.executable, "-m", "ethosu.vela", path, "--accelerator-config", "ethos-u55-128"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True, cwd=tmp_path).stdout
    assert re.search(r"CPU operators = (\d+)", printed)[1] == "0"
