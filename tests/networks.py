"""Small networks for the tests of budgets, and their ledgers."""

import numpy as np

import qcompiler as qc
from qcompiler.config import resolve
from qcompiler.fitting import runner
from qcompiler.job.counting import ledger_of
from qcompiler.job.opening import open_job
from qcompiler.passes.canonicalize import Canonicalize
from qcompiler.passes.place import Place
from tests.graphs import model, samples

QUICK = {"sensitivity": "measured", "effort": "fast"}  # no torch, and no refinement


def residual():
    return model(
        """g (float[N,3,8,8] x) => (float[N,10] y) {
        [stem] a = Conv<pads=[1,1,1,1]>(x, w1, b1)
        r = Relu(a)
        [wide] b = Conv<pads=[1,1,1,1]>(r, w2)
        s = Relu(b)
        [back] c = Conv(s, w3)
        [add] d = Add(c, r)
        [pool] p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(d)
        f = Flatten(p)
        [head] y = Gemm<transB=1>(f, w4) }""",
        w1=(8, 3, 3, 3), b1=8, w2=(16, 8, 3, 3), w3=(8, 16, 1, 1), w4=(10, 128),
    )  # fmt: skip


def branches(gains=(0.01, 1.0, 0.1)):
    """Layers of one size, which matter to the output as much as their gains say."""
    lines = [
        f"[layer{i}] m{i} = MatMul(x, w{i})\n s{i} = Mul(m{i}, g{i})\n t{i} = Sin(s{i})" for i in range(len(gains))
    ]
    constants = {f"w{i}": (32, 32) for i in range(len(gains))} | {f"g{i}": gain for i, gain in enumerate(gains)}
    total = ", ".join(f"t{i}" for i in range(len(gains)))
    return model(f"g (float[N,32] x) => (float[N,32] y) {{ {' '.join(lines)} y = Sum({total}) }}", **constants)


def compiled(proto, count=64, **options):
    return qc.quantize(proto, samples(proto, count), **options)


def placed(proto, **options):
    program, context = open_job(proto, samples(proto, 2), resolve(None, options))
    return program, runner.run([Canonicalize(), Place()], program, context)


def ledger(proto, **options):
    return ledger_of(*placed(proto, **options))


def random_network(seed, layers):
    """Gemms of random sizes, some joined to an earlier tensor."""
    random, lines, constants, widths = np.random.default_rng(seed), [], {}, {"t0": 8}
    for index in range(1, layers + 1):
        source, width = str(random.choice(list(widths)[-2:])), int(random.choice([8, 24, 40]))
        constants[f"w{index}"] = (widths[source], width)
        lines.append(f"t{index} = Gemm({source}, w{index})")
        widths[f"t{index}"] = width
    ends = [name for name in widths if not any(f"({name}," in line for line in lines)]
    outputs = ", ".join(f"float[N,{widths[name]}] {name}" for name in ends)
    return model(f"g (float[N,8] t0) => ({outputs}) {{ {' '.join(lines)} }}", **constants)
