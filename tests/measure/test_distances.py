import numpy as np
import pytest
from scipy.special import rel_entr, softmax

from qcompiler.ir.model import Model
from qcompiler.measure.distances import distance
from qcompiler.runtime.reruns import Reruns
from tests.graphs import constants, model, run, samples
from tests.networks import placed

A, B = np.float32([[3, 4], [1, 0]]), np.float32([[6, 8], [0, 1]])


def test_each_distance_is_its_formula():
    p, q = softmax(A, 1), softmax(B, 1)
    assert distance("mse", A, B) == distance("auto", A, B) == pytest.approx(27 / 26)
    assert distance("cosine", A, B) == pytest.approx(0.5)
    assert distance("kl", A, B) == pytest.approx(rel_entr(p, q).sum(1).mean(), rel=1e-5)
    assert distance("auto", p, q, softmax_axis=1) == pytest.approx(rel_entr(p, q).sum(1).mean(), rel=1e-5)
    assert distance("mse", np.arange(4), np.array([0, 1, 2, 9])) == 1 / 16


def test_a_rerun_holds_only_what_follows_and_gives_what_the_whole_model_would():
    text = """g (float[N,4] x) => (float[N,4] y) {
        a = MatMul(x, w1)
        s = SequenceConstruct(a, x)
        b = MatMul(a, w2)
        t = SequenceInsert(s, b)
        c = ConcatFromSequence<axis=1>(t)
        y = MatMul(c, w3) }"""
    proto = model(text, w1=(4, 4), w2=(4, 4), w3=(12, 4))
    changed = {**constants(proto), "w2": np.eye(4, dtype=np.float32)}
    reruns = Reruns(Model.from_proto(proto), ["a", "y"], [["w2"]])
    assert reruns.tails == [[2, 3, 4, 5]]
    (batches,) = reruns.float_runs(placed(proto)[1].data, 2)
    (((_, moved),),) = map(list, reruns.rerun(0, [{"w2": changed["w2"]}], batches))
    assert list(moved) == ["y"]
    np.testing.assert_allclose(moved["y"], run(model(text, **changed), samples(proto, 2))[0], rtol=1e-5, atol=1e-6)
