import copy

import numpy as np
import pytest
import torch

import qcompiler as qc
from qcompiler.fitting import runner
from qcompiler.job.opening import open_job
from qcompiler.qdq.emit import emit
from qcompiler.training.refinement.blocks import cut
from qcompiler.training.refinement.integers import Regularizer
from qcompiler.training.refinement.student import Student
from tests.graphs import model, run, samples

RESIDUAL = """g (float[N,16] x) => (float[N,16] y) {
    a = Gemm(x, w1, b)
    r = Relu(a)
    p = Gemm(r, w2, b2)
    s = Relu(p)
    q = Gemm(s, w3)
    d = Add(q, r)
    t = Relu(d)
    e = Gemm(t, w4)
    u = Relu(e)
    y = Gemm(u, w5)
}"""


@pytest.fixture(scope="module")
def planned():
    proto = model(RESIDUAL, b=16, b2=16, **{f"w{number}": (16, 16) for number in range(1, 6)})
    feeds = samples(proto, 128)
    feeds["x"] = feeds["x"] * 0.1 + feeds["x"][:, :1]  # correlated columns, which error feedback moves far
    program, context = open_job(proto, feeds, qc.Config(weight_bits=4))
    runner.run(qc.default_pipeline(weight_bits=4), program, context)
    return program, context.target, feeds


def test_starts_from_exactly_the_integers_of_the_plan(planned):
    program, target, feeds = planned
    slot, values = program.plan.slots["w2"], program.tensors()["w2"].values
    assert np.abs(slot.integers - values / slot.quantizer.spread(slot.quantizer.scale, values.shape)).max() > 1
    student, same = Student(program, True, 1, torch.device("cpu")), copy.copy(program)
    same.plan = student.plan()
    model = emit(program, target).to_proto()
    assert emit(same, target).to_proto() == model
    got = student.module.eval()(torch.from_numpy(feeds["x"])).numpy()
    assert np.isclose(got, run(model, feeds)[0], atol=1e-4).mean() > 0.99


@pytest.mark.parametrize("max_steps", [1, 3])
def test_an_integer_moves_no_further_than_allowed_nor_off_the_grid(planned, max_steps):
    student, slot = Student(planned[0], True, max_steps, torch.device("cpu")), planned[0].plan.slots["w2"]
    weight = student.weights["w2"]
    weight.levels.add_(100).requires_grad_(True)
    Regularizer([weight], 0.1, lambda: 0.0).step()
    np.testing.assert_array_equal(student.plan().slots["w2"].integers, np.minimum(slot.integers + max_steps, 7))


def test_the_regularizer_hardens_soft_weights_as_the_run_goes_on(planned):
    weight, gaps = Student(planned[0], True, 1, torch.device("cpu")).weights["w2"], []
    weight.levels.mul_(0).add_(0.3).requires_grad_(True)
    weight.soft, weight.max_steps = True, 16
    for progress in (0.0, 0.5, *[1.0] * 10):
        Regularizer([weight], 0.1, lambda now=progress: now).step()
        gaps.append(weight.levels.max().item())
    assert gaps[0] == pytest.approx(0.3) and 0.2 < gaps[1] < gaps[0] and gaps[-1] == 0


def test_a_cut_keeps_a_residual_block_whole(planned):
    blocks = cut(planned[0], ["y"])
    assert [(block.inputs, block.compared) for block in blocks] == [(("x",), ("t",)), (("t",), ("y",))]
    assert {"w1", "w2", "w3"} <= blocks[0].tensors and "w4" not in blocks[0].tensors
