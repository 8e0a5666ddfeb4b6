"""Each op writer against ONNX Runtime: in float, and on integers on both of LiteRT's interpreters."""

import numpy as np
import onnx
import pytest
from tflite_micro.python.tflite_micro import runtime

import qcompiler as qc
from qcompiler.exporters.litert.writers import WRITERS
from qcompiler.runtime.adapters.litert import LiteRt
from tests.exporters.cases import INTEGER, OTHERS, after_conv, case, floats, ints
from tests.exporters.tflite import assert_as_onnx, ops, quantized, sample, written
from tests.graphs import model, op_types, run, sqnr

CASES = INTEGER | OTHERS
SIXTEEN_BITS = [
    "conv strided", "conv depthwise", "deconv cropped", "matmul with bias", "matmul of activations", "max pool",
    "average pool", "global average pool", "add", "sub from a constant", "mul by a gate", "hardsigmoid", "swish",
    "tanh", "softmax", "concat", "nearest", "channel shuffle",
]  # fmt: skip


class MicroHere:
    """The microcontroller interpreter without a process of its own, which would take longer than the test."""

    def __init__(self, file):
        self.file, self.interpreter = file, runtime.Interpreter.from_bytes(file.content, arena_size=1 << 20)

    def run(self, feeds):
        for index, end in enumerate(self.file.inputs):
            self.interpreter.set_input(end.encoded(feeds[end.name]), index)
        self.interpreter.invoke()
        return [end.decoded(self.interpreter.get_output(index)) for index, end in enumerate(self.file.outputs)]


def test_every_writer_has_a_case():
    assert set(WRITERS) <= {op for proto in CASES.values() for op in op_types(proto)}


@pytest.mark.parametrize("name", CASES)
def test_in_float(name):
    feeds = sample(CASES[name])
    assert_as_onnx(CASES[name], feeds, written(CASES[name], feeds))


@pytest.mark.parametrize("name", INTEGER)
def test_on_integers(name):
    proto, feeds = quantized(INTEGER[name]), sample(INTEGER[name])
    file = written(proto, feeds, "int8")
    assert not file.float_ops
    assert not {"QUANTIZE", "DEQUANTIZE"} & set(ops(file.content))
    assert_as_onnx(proto, feeds, file)
    # The reference kernels round twice, so the stem may be a step off, which the op after it may magnify.
    assert_as_onnx(proto, feeds, file, MicroHere, steps=3)


@pytest.mark.parametrize("name", SIXTEEN_BITS)
def test_on_16_bit_integers(name):
    proto, feeds = quantized(INTEGER[name], activation_bits=16), sample(INTEGER[name])
    file = written(proto, feeds, "int8", for_micro=True)
    assert not file.float_ops
    assert file.inputs[0].dtype == "int16"
    for kind in (LiteRt, MicroHere):
        assert sqnr(run(proto, feeds)[0], kind(file).run(feeds)[0]) > 55


@pytest.mark.parametrize("name", ["reduce max", "hardswish", "pad reflect", "linear half_pixel"])
def test_ops_with_no_16_bit_kernel_still_run_on_microcontrollers(name):
    proto, feeds = quantized(INTEGER[name], activation_bits=16), sample(INTEGER[name])
    file = written(proto, feeds, "int8", for_micro=True)
    assert not file.float_ops
    assert sqnr(run(proto, feeds)[0], MicroHere(file).run(feeds)[0]) > 30


@pytest.mark.parametrize(
    ("proto", "message"),
    [
        (
            case("[top] y = NonZero(x)\n y2 = NonZero(x)\n y3 = Det(x)"),
            r"NonZero \(node 'top' and 1 more\); Det \(node",
        ),
        (after_conv('[up] y = Resize<mode="cubic">(c, "", s)', s=floats(1, 1, 2, 2)), r"'up' \(Resize\).*nearest or"),
        (case("[p] y = MaxPool<kernel_shape=[2,2], dilations=[2,2]>(x)"), r"'p' \(MaxPool\).*no dilation"),
        (case("p, i = MaxPool<kernel_shape=[2,2]>(x)\n y = Identity(i)"), "does not compute 'i'"),
        (case("i = ArgMax<keepdims=0>(x)\n y = Slice(x, i, e)", (4, 1), e=ints(4)), "start must be constant"),
        (case("y = ArgMax<select_last_index=1>(x)"), "without select_last_index"),
        (model("g (string[2] x) => (string[2] y) { y = Identity(x) }"), "input 'x'.*take no text"),
        (
            model(
                """g (bool x) => (bool y) { [choice] y = If<then_branch = a () => (bool p) { p = Not(x) },
                else_branch = b () => (bool q) { q = Identity(x) }>(x) }"""
            ),
            r"If \(node 'choice'\).*unrolled",
        ),
    ],
)
def test_what_cannot_be_written_is_named_with_a_way_out(proto, message):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(proto.graph.input[0].type.tensor_type.elem_type)
    feeds = {"x": np.array(["a", "b"], object)} if dtype.hasobject else sample(proto)
    with pytest.raises(qc.ModelError, match=message):
        written(proto, feeds)
