import numpy as np
import pytest
import torch

import qcompiler as qc
from qcompiler.interpreter.hessian import Hessians, Request, value_bins
from qcompiler.ir import serialize
from qcompiler.job.opening import open_job
from tests.graphs import constants, model, samples

MLP = """g (float[N,6] x) => (float[N,3] y) {
    h = MatMul(x, w1)
    r = Tanh(h)
    y = MatMul(r, w2)
}"""
WEIGHTS = {"w1": (6, 5), "w2": (5, 3)}


def service(proto, feeds, **options):
    program, context = open_job(proto, feeds, qc.Config())
    serialize.infer_types(program)
    return Hessians(program, context.data, **{"tolerance": 0.02, "max_iterations": 256, **options})


def exact(proto, x):
    """The diagonal of JᵀJ over the output's power, for each sample, of w1 and of h."""
    w1, w2 = (torch.tensor(constants(proto)[name]) for name in WEIGHTS)
    x = torch.tensor(x)
    power = ((x @ w1).tanh() @ w2).square().sum(1).mean()
    by_weight = torch.autograd.functional.jacobian(lambda w: (x @ w).tanh() @ w2, w1)
    by_activation = torch.autograd.functional.jacobian(lambda h: h.tanh() @ w2, x @ w1).sum(2)
    return [(each.square().sum(1) / power).numpy() for each in (by_weight, by_activation)]


def distance(got, want):
    assert got.shape == np.shape(want)
    return np.linalg.norm(got - want) / np.linalg.norm(want)


@pytest.mark.parametrize("per_sample", [False, True])
def test_matches_the_exact_diagonal_at_every_granularity(per_sample):
    proto = model(MLP, **WEIGHTS)
    feeds = samples(proto, 4)
    weight, activation = exact(proto, feeds["x"])
    wanted = {
        Request("w1", "element", 0, per_sample): weight,
        Request("w1", "channel", 1, per_sample): weight.sum(1),
        Request("w1", "channel", -2, per_sample): weight.sum(2),
        Request("w1", "tensor", 0, per_sample): weight.sum((1, 2)),
        Request("h", "element", 0, per_sample): activation,
        Request("h", "channel", -1, per_sample): activation,
        Request("h", "tensor", 0, per_sample): activation.sum(1),
    }
    got = service(proto, feeds).estimate({request: request for request in wanted})
    for request, rows in wanted.items():
        assert distance(got[request], rows if per_sample else rows.mean(0)) < 0.12, request


def test_a_single_output_value_is_exact_at_once_and_is_not_measured_again():
    proto = model(MLP.replace("N,3", "N,1"), w1=(6, 5), w2=(5, 1))
    feeds = samples(proto, 8)
    hessians = service(proto, feeds)
    first = hessians.per_channel({"h": 1})["h"]
    np.testing.assert_allclose(first, exact(proto, feeds["x"])[1].mean(0), rtol=1e-4)
    assert hessians.iterations == 2
    assert hessians.per_channel({"h": 1})["h"] is first


def test_stops_at_the_tolerance_or_at_the_bound():
    proto = model(MLP, **WEIGHTS)
    counts = []
    for tolerance, most in [(0.5, 64), (0.08, 64), (0, 5), (0, 1)]:
        hessians = service(proto, samples(proto, 8), tolerance=tolerance, max_iterations=most)
        hessians.estimate({"h": Request("h", "element")})
        counts.append(hessians.iterations)
    assert counts[0] == 2 < counts[1] < 64 and counts[2:] == [5, 1]


@pytest.mark.parametrize("outputs", ["float[N,1] p, float[N,1] q", "float[N,2] both"])
def test_outputs_count_by_their_own_power(outputs):
    text = f"g (float[N,4] x) => ({outputs}) {{ a = Relu(x) b = Relu(x) p = MatMul(a, w) q = MatMul(b, huge) JOIN }}"
    w = np.arange(1, 5, dtype=np.float32).reshape(4, 1)
    proto = model(text.replace("JOIN", "both = Concat<axis=1>(p, q)" * ("both" in outputs)), w=w, huge=1000 * w)
    got = service(proto, samples(proto, 8)).per_tensor(["a", "b"])
    assert got["a"] > 0 and got["a"] == pytest.approx(got["b"], rel=1e-4)


@pytest.mark.parametrize(("op", "output"), [("Sigmoid", "float[N,3]"), ("ArgMax<axis=1>", "int64[N,1]")])
def test_looks_through_a_final_op_that_hides_the_logits(op, output):
    plain = model(MLP, **WEIGHTS)
    hidden = model(MLP.replace("float[N,3] y", f"{output} z").replace("}", f"z = {op}(y) }}"), **WEIGHTS)
    want, got = (
        service(each, samples(plain, 8), max_iterations=4).estimate({0: Request("w1", "element")})[0]
        for each in (plain, hidden)
    )
    np.testing.assert_allclose(got, want, rtol=1e-5)


def test_a_softmax_ignores_what_moves_all_logits_alike_and_its_own_output_still_counts():
    text = "g (float[N,4] x) => (float[N,3] p) { a = MatMul(x, w) b = MatMul(x, v) y = Add(a, b) p = Softmax(y) }"
    proto = model(text, w=(4, 3), v=(4, 1))
    feeds = samples(proto, 8)
    got = service(proto, feeds, max_iterations=64).per_tensor(["a", "b", "p"])
    logits = feeds["x"] @ constants(proto)["w"]
    assert got["a"] == pytest.approx(2 / (3 * logits.var(1).mean()), rel=0.1)
    assert got["b"] < 1e-10
    assert got["p"] == pytest.approx(3 / torch.tensor(logits).softmax(1).square().sum(1).mean().item(), rel=1e-4)


def test_a_tensor_in_a_loop_counts_at_every_turn_and_one_never_made_is_zero():
    text = """g (float[N,2] x) => (float[N,2] y) {
        z = Loop(three, yes, x) <body = b (int64 i, bool c, float[N,2] s) => (bool d, float[N,2] t) {
            d = Identity(c)
            t = Mul(s, two)
        }>
        y = If(yes) <then_branch = p () => (float[N,2] u) { u = Neg(z) },
                     else_branch = q () => (float[N,2] v) { v = Abs(z) }>
    }"""
    proto = model(text, three=np.array(3), yes=np.array(True), two=2.0)
    feeds = samples(proto, 4)
    got = service(proto, feeds).per_channel({"t": 1, "v": 1})
    np.testing.assert_allclose(got["t"], np.full(2, (16 + 4 + 1) / ((8 * feeds["x"]) ** 2).sum(1).mean()), rtol=1e-4)
    np.testing.assert_array_equal(got["v"], [0, 0])


def test_sums_by_value_show_which_values_matter():
    proto = model("g (float[N,8] x) => (float[N,8] y) { y = Relu(x) }")
    feeds = samples(proto, 16)
    got = service(proto, feeds).estimate({0: Request("x", "value")})[0]
    positive = feeds["x"][feeds["x"] > 0]
    np.testing.assert_allclose(got, np.bincount(value_bins(positive), minlength=len(got)) / (positive**2).sum(), 1e-4)
