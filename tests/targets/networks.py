"""Small networks that between them have what the targets' sets are about, and a look into the files made of them."""

import numpy as np

import qcompiler as qc
from qcompiler.frontends.naming import set_scope
from tests.graphs import constants, model, samples


def ints(*values):
    return np.array(values, np.int64)


def residual():
    return model(
        """g (float[N,3,8,8] x) => (float[N,10] y) {
            c1 = Conv<pads=[1,1,1,1]>(x, w1, b1)
            r1 = Relu(c1)
            p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r1)
            c2 = Conv<pads=[1,1,1,1], group=8>(p, w2, b2)
            r2 = Clip(c2, zero, six)
            c3 = Conv(r2, w3, b3)
            s = Add(c3, p)
            r3 = Relu(s)
            c4 = Conv(r3, w4)
            a = GlobalAveragePool(c4)
            f = Flatten(a)
            y = Gemm<transB=1>(f, w5, b5)
        }""",
        w1=(8, 3, 3, 3), b1=8, w2=(8, 1, 3, 3), b2=8, w3=(8, 8, 1, 1), b3=8, w4=(8, 8, 1, 1), w5=(10, 8), b5=10,
        zero=0.0, six=6.0,
    )  # fmt: skip


def branches():
    return model(
        """g (float[N,4,8,8] x) => (float[N,4,16,16] y) {
            c1 = Conv(x, w1, b1)
            g = Sigmoid(c1)
            c2 = Conv(x, w2)
            t = Tanh(c2)
            c3 = Conv(x, w3)
            j = Concat<axis=1>(g, t, c3)
            p = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(j)
            u = Resize(p, , scales)
            y = Conv(u, w4)
        }""",
        w1=(4, 4, 1, 1), b1=4, w2=(4, 4, 1, 1), w3=(4, 4, 1, 1), w4=(4, 12, 1, 1),
        scales=np.array([1, 1, 2, 2], np.float32),
    )  # fmt: skip


def gated():
    return model(
        """g (float[N,4,8,8] x) => (float[N,4,16,16] y) {
            c1 = Conv(x, w1, b1)
            g = Sigmoid(c1)
            swish = Mul(c1, g)
            c2 = Conv<pads=[1,1,1,1]>(swish, w2)
            h = HardSwish(c2)
            m = ReduceMean<axes=[2,3]>(h)
            e = Conv(m, w3)
            gate = HardSigmoid(e)
            scaled = Mul(h, gate)
            shifted = Sub(scaled, offset)
            l = LeakyRelu(shifted)
            y = ConvTranspose<strides=[2,2]>(l, w4, b4)
        }""",
        w1=(8, 4, 1, 1), b1=8, w2=(8, 8, 3, 3), w3=(8, 8, 1, 1), offset=(8, 1, 1), w4=(8, 4, 2, 2), b4=4,
    )  # fmt: skip


def attention():
    return model(
        """g (float[N,6,64] x) => (float[N,6,16] y) {
            n = LayerNormalization(x, gain, offset)
            q = MatMul(n, wq)
            k = MatMul(n, wk)
            t = Transpose<perm=[0,2,1]>(k)
            s = MatMul(q, t)
            d = Mul(s, small)
            a = Softmax(d)
            v = MatMul(a, n)
            r = Add(v, x)
            p = MatMul(r, w1)
            h = Add(p, b1)
            half = Div(h, root2)
            e = Erf(half)
            e1 = Add(e, one)
            m = Mul(h, e1)
            gelu = Mul(m, point5)
            y = MatMul(gelu, w2)
        }""",
        gain=np.ones(64, np.float32), offset=np.zeros(64, np.float32), wq=(64, 16), wk=(64, 16), small=0.02,
        w1=(64, 64), b1=64, w2=(64, 16), root2=2**0.5, one=1.0, point5=0.5,
    )  # fmt: skip


def joined():
    return model(
        """g (float[N,4,4,4] x) => (float[N,6] y) {
            c = Conv(x, w1)
            s = Sigmoid(c)
            floor = Max(s, least)
            padded = Pad(floor, pads, fill)
            a, b = Split<axis=1>(padded)
            j = Concat<axis=1>(b, a)
            f = Reshape(j, shape)
            l = Gemm(f, w2, b2)
            y = Softmax(l)
        }""",
        w1=(4, 4, 1, 1), least=0.3, pads=ints(0, 0, 1, 1, 0, 0, 0, 0), fill=-1.5, shape=ints(-1, 100),
        w2=np.random.default_rng(0).normal(0, 0.1, (100, 6)).astype(np.float32), b2=6,
    )  # fmt: skip


def modular():
    """As a front end leaves it: each node has the path of its module, and the classes along that."""
    proto = model(
        """g (float[N,4,4,4] x) => (float[N,4,4,4] y) {
            [stem] a = Conv(x, w1)
            [squeeze] b = Conv(a, w2)
            [gate] g = Sigmoid(b)
            [product] m = Mul(a, g)
            [head] c = Conv(m, w3)
            [curve] y = Tanh(c)
        }""",
        w1=(4, 4, 1, 1), w2=(4, 4, 1, 1), w3=(4, 4, 1, 1),
    )  # fmt: skip
    origins = {
        "stem": ("stem", "Conv2d"),
        "squeeze": ("body.1.conv", "Sequential/Gate/Conv2d"),
        "gate": ("body.1.act", "Sequential/Gate/Sigmoid"),
        "product": ("body.1", "Sequential/Gate"),
        "head": ("body.10.conv", "Sequential/Head/Conv2d"),
        "curve": ("body.10.act", "Sequential/Head/Squash"),
    }
    for node in proto.graph.node:
        scope, classes = origins[node.name]
        set_scope(node, scope, classes.split("/"))
    return proto


NETWORKS = {each.__name__: each for each in (residual, branches, gated, attention, joined)}


def compiled(before, target, count=32, **options):
    """As placed: with no balancing or repair, and none of the optional passes that a target turns on."""
    passes = {"repair": False, "balance_channels": False, **dict.fromkeys(qc.targets.load(target).passes, False)}
    return qc.quantize(before, samples(before, count), target=target, effort="fast", passes=passes, **options)


def descriptor(folder, text):
    (path := folder / "npu.toml").write_text(text, encoding="utf-8")
    return path


class File:
    """The quantizers around the nodes of a QDQ model, read without qcompiler."""

    def __init__(self, proto):
        self.nodes, self.values = list(proto.graph.node), constants(proto)
        self.makers = {name: node for node in self.nodes for name in node.output}

    def node(self, op, index=0):
        return [node for node in self.nodes if node.op_type == op][index]

    def parameters(self, node):
        """Scale and zero point."""
        return self.values[node.input[1]], self.values[node.input[2]] if len(node.input) > 2 else np.int32(0)

    def before(self, node, index=0):
        maker = self.makers.get(node.input[index])
        return self.parameters(maker) if maker and maker.op_type == "DequantizeLinear" else None

    def after(self, node):
        readers = (each for each in self.nodes if each.op_type == "QuantizeLinear" and each.input[0] == node.output[0])
        return next(map(self.parameters, readers), None)

    def integers(self, node, index=1):
        name = node.input[index]
        while name in self.makers:
            name = self.makers[name].input[0]
        return self.values[name]
