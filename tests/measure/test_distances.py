import numpy as np
import pytest
from scipy.special import rel_entr, softmax

from qcompiler.measure.distances import distance

A, B = np.float32([[3, 4], [1, 0]]), np.float32([[6, 8], [0, 1]])


def test_each_distance_is_its_formula():
    p, q = softmax(A, 1), softmax(B, 1)
    assert distance("mse", A, B) == distance("auto", A, B) == pytest.approx(27 / 26)
    assert distance("cosine", A, B) == pytest.approx(0.5)
    assert distance("kl", A, B) == pytest.approx(rel_entr(p, q).sum(1).mean(), rel=1e-5)
    assert distance("auto", p, q, softmax_axis=1) == pytest.approx(rel_entr(p, q).sum(1).mean(), rel=1e-5)
    assert distance("mse", np.arange(4), np.array([0, 1, 2, 9])) == 1 / 16
