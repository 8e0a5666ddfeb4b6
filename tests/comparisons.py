"""Pairs of models for the tests of `compare`: ours, other tools', and spoilt ones."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnxruntime import quantization

import qcompiler as qc
from qcompiler.ir.model import rename_tensors
from tests.graphs import model, positive, samples

UNEVEN = np.geomspace(0.1, 4, 8).astype(np.float32)  # so that balancing has work to do


@functools.cache
def cnn():
    return model(
        """g (float[N,3,8,8] x) => (float[N,10] y) {
        [stem] a = Conv<pads=[1,1,1,1]>(x, w1)
        [norm] n = BatchNormalization(a, gamma, beta, mean, variance)
        [act] r = Relu(n)
        [wide] b = Conv<pads=[1,1,1,1]>(r, w2, b2)
        [act2] s = Relu(b)
        [back] c = Conv(s, w3, b3)
        [add] d = Add(c, r)
        [act3] e = Relu(d)
        [pool] p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(e)
        [flat] f = Flatten(p)
        [head] y = Gemm<transB=1>(f, w4, b4) }""",
        w1=(8, 3, 3, 3), gamma=UNEVEN, beta=UNEVEN / 4, mean=8, variance=positive(8), w2=(16, 8, 3, 3), b2=16,
        w3=(8, 16, 1, 1), b3=8, w4=(10, 128), b4=10,
    )  # fmt: skip


def data(count=64):
    return samples(cnn(), count)


@functools.cache
def ours(**options):
    return qc.quantize(cnn(), data(), **options).model


def copied(proto):
    return onnx.ModelProto.FromString(proto.SerializeToString())


def by_onnxruntime(proto, feeds, **options):
    count = len(next(iter(feeds.values())))
    runs = ({name: array[at : at + 1] for name, array in feeds.items()} for at in range(count))

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(runs, None)

    options = {"per_channel": True, "reduce_range": True, "activation_type": quantization.QuantType.QUInt8, **options}
    with tempfile.TemporaryDirectory() as folder:
        quantization.quantize_static(copied(proto), path := Path(folder) / "out.onnx", Reader(), **options)
        return onnx.load(path)


@functools.cache
def theirs(**options):
    return by_onnxruntime(cnn(), data(), **options)


def quantizer_of(proto, tensor):
    """The Q node of an activation, or the DQ node of a weight."""
    return next(
        node
        for node in proto.graph.node
        if (node.op_type, tensor) in (("QuantizeLinear", node.input[0]), ("DequantizeLinear", node.output[0]))
    )


def edited(proto, name, change):
    proto = copied(proto)
    stored = next(each for each in proto.graph.initializer if each.name == name)
    values = numpy_helper.to_array(stored)
    stored.CopyFrom(numpy_helper.from_array(np.asarray(change(values), values.dtype), name))
    return proto


def shrunk(proto, tensor, by=20):
    return edited(proto, quantizer_of(proto, tensor).input[1], lambda scale: scale / by)


def anonymous(proto):
    """With every name changed, and the new names of the tensors."""
    proto = copied(proto)
    old = dict.fromkeys(name for node in proto.graph.node for name in (*node.input, *node.output) if name)
    names = {name: f"t{number}" for number, name in enumerate(old)}
    rename_tensors(proto.graph, names)
    for number, node in enumerate(proto.graph.node):
        node.name = f"op{number}"
    proto.producer_name = "another tool"
    del proto.metadata_props[:]
    return proto, names
