import numpy as np

from tests.graphs import apply, constants, model, op_types, run, samples, sqnr


def test_layers_compute_in_float32_between_casts():
    text = "g (float16[N,4] x) => (float16[N,4] y) { p = MatMul(x, w)  y = Relu(p) }"
    before = model(text, w=np.arange(16, dtype=np.float16).reshape(4, 4))
    after = apply([], before)
    assert (op_types(after), constants(after)["w"].dtype) == (["Cast", "MatMul", "Relu", "Cast"], np.float32)
    (want,), (got,) = run(before, samples(before)), run(after, samples(before))
    assert got.dtype == np.float16
    assert sqnr(want, got) > 60


def test_float64_that_no_layer_uses_is_left_alone():
    text = "g (float[N,4] x) => (double[N,4] y) { p = MatMul(x, w)  d = Cast<to=11>(p)  y = Add(d, c) }"
    assert constants(apply([], model(text, w=(4, 4), c=np.array(1e-300))))["c"] == 1e-300


def test_the_lowest_float64_stays_finite():
    text = "g (double[N,4] x) => (double[N,4] y) { p = MatMul(x, w)  y = Max(p, c) }"
    after = apply([], model(text, w=np.eye(4), c=np.array(np.finfo(np.float64).min)))
    assert constants(after)["c"] == np.finfo(np.float32).min
