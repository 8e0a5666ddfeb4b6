import numpy as np
import pytest
from scipy.ndimage import uniform_filter

import qcompiler as qc
from tests.graphs import model, run, sqnr

LAYERS = {
    "conv": ("Conv<pads=[1,1,1,1]>(x, w, b)", (8, 8, 3, 3), 8),
    "strided grouped conv": ("Conv<group=2, strides=[2,2]>(x, w, b)", (8, 4, 3, 3), 8),
    "dilated depthwise conv": ("Conv<group=8, dilations=[2,2]>(x, w, b)", (8, 1, 3, 3), 8),
    "transposed conv": ("ConvTranspose<strides=[2,2], group=2>(x, w, b)", (8, 4, 4, 4), 8),
    "matmul": ("MatMul(x, w)", (12, 8), 8),
}


def smooth(count, seed):
    """Neighbours and channels are correlated, and the mean is not zero, as after a Relu."""
    noise = np.random.default_rng(seed).normal(size=(count, 8, 12, 12))
    return {"x": (6 * uniform_filter(noise, (1, 5, 7, 7), mode="wrap") + 0.5).astype(np.float32)}


def quality(proto, data=None, **passes):
    options = {"weight_bits": 4, "activation_bits": "float", "target": "pot"}
    result = qc.quantize(proto, data or smooth(64, 0), passes={"refit_layers": False, **passes}, **options)
    return sqnr(run(proto, smooth(8, 1))[0], run(result.model, smooth(8, 1))[0])


def layer(name):
    call, shape, channels = LAYERS[name]
    return model(f"g (float[N,8,12,12] x) => (float[N,C,H,W] y) {{ y = {call} }}", w=shape, b=channels)


@pytest.mark.parametrize("name", LAYERS)
def test_error_feedback_beats_rounding_to_nearest(name):
    assert quality(layer(name)) > quality(layer(name), round_weights=False) + 1.5


def test_bias_correction_removes_the_mean_error():
    plain = quality(layer("conv"), round_weights=False, correct_biases=False)
    assert quality(layer("conv"), round_weights=False) > plain + 2


@pytest.mark.parametrize("x", [np.ones((2, 8, 12, 12), np.float32), smooth(1, 0)["x"][:, :1].repeat(8, 1)])
def test_a_singular_covariance_still_beats_rounding_to_nearest(x):
    nearest = quality(layer("conv"), {"x": x}, round_weights=False)
    assert quality(layer("conv"), {"x": x}) > nearest + 1.5
