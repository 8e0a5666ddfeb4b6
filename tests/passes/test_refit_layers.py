import numpy as np
import pytest

import qcompiler as qc
from qcompiler.fitting import rows
from qcompiler.fitting.refitting import refit
from qcompiler.ir.quantizer import Quantizer
from qcompiler.ir.sequel import Sequel
from qcompiler.passes import refit_layers
from qcompiler.runtime import slices
from tests.graphs import model, run, samples, sqnr

NETWORK = """g (float[N,3,12,12] x) => (float[N,4,24,24] y) {
    c1 = Conv(x, w1, b1)
    r1 = Relu(c1)
    c2 = Conv<pads=[1,1,1,1], group=48>(r1, w2)
    r2 = Relu(c2)
    c3 = Conv(r2, w3, b3)
    s = Add(r1, c3)
    y = ConvTranspose<strides=[2,2]>(s, w4)
}"""


def network():
    shapes = {"w1": (48, 3, 1, 1), "w2": (48, 1, 3, 3), "w3": (48, 48, 1, 1), "w4": (48, 4, 2, 2)}
    return model(NETWORK, b1=48, b3=48, **shapes)


def compiled(proto, count=128, refit=True, **options):
    result = qc.quantize(proto, samples(proto, count), passes={"refit_layers": refit}, debug=True, **options)
    test = samples(proto, 64, seed=9)
    return sqnr(run(proto, test)[0], run(result.model, test)[0]), result


@pytest.mark.parametrize(
    "options",
    [
        {"weight_bits": 4},
        {"weight_bits": 2},
        {"weight_bits": 3, "target": "pot"},
        {"weight_bits": 4, "weight_method": "symmetric_codebook"},
    ],
)
def test_beats_error_feedback_alone(options):
    refitted, result = compiled(network(), **options)
    assert refitted > compiled(network(), refit=False, **options)[0] + 1
    assert not result.report.violations


def test_leaves_an_8_bit_model_alone():
    with_it, without = (compiled(network(), refit=refit)[1].model for refit in (True, False))
    assert with_it.SerializeToString() == without.SerializeToString()


def test_two_samples_are_enough_to_gain():
    assert compiled(network(), 2, weight_bits=4)[0] > compiled(network(), 2, False, weight_bits=4)[0] + 1


def test_the_result_does_not_depend_on_where_activations_are_held(monkeypatch):
    held = compiled(network(), weight_bits=4, target="pot")[1].model
    monkeypatch.setattr(slices, "_STATE_BYTES", 0)
    assert compiled(network(), weight_bits=4, target="pot")[1].model.SerializeToString() == held.SerializeToString()


def test_fits_blocks_of_a_matmul():
    mixing = np.random.default_rng(3).normal(size=(16, 128)).astype(np.float32)
    proto = model(
        """g (float[N,5,16] x) => (float[N,5,32] y) {
            m = MatMul(x, mixing)
            a = Tanh(m)
            h = MatMul(a, w)
            y = Add(h, b)
        }""",
        mixing=mixing * 0.1,
        w=(128, 32),
        b=32,
    )
    options = {"weight_bits": 4, "activation_bits": "float"}
    assert compiled(proto, **options)[0] > compiled(proto, refit=False, **options)[0] + 1


def test_the_end_of_a_branch_takes_on_the_error_of_its_shortcut(monkeypatch):
    proto = model(
        """g (float[N,16,6,6] x) => (float[N,16,6,6] y) {
            shortcut = Conv(x, coarse)
            branch = Conv<pads=[1,1,1,1]>(x, fine, b)
            y = Add(shortcut, branch)
        }""",
        coarse=(16, 16, 1, 1),
        fine=(16, 16, 3, 3),
        b=16,
    )
    options = {"rules": [{"select": {"name": "shortcut"}, "weight_bits": 2}]}
    absorbed = compiled(proto, **options)[0]
    monkeypatch.setattr(refit_layers, "_MOST_ABSORBED", 0)
    assert absorbed > compiled(proto, **options)[0] + 6


def test_a_faint_branch_is_not_overwhelmed_by_its_shortcut():
    x = np.random.default_rng(0).normal(size=(3, 500, 4)).astype(np.float32)
    y, shortcut, error = x[0] * 1e-3, x[1], x[2] * 0.1
    sequel = Sequel(None, np.ones(4, np.float32), np.zeros(4, np.float32), None, False)
    target, _ = rows.Rows(y, y, (shortcut, shortcut + error)).targets(sequel, refit_layers._MOST_ABSORBED)
    assert 0 < (target - y).std() < y.std()


@pytest.mark.parametrize("shape", ["1,8,1,1", "N,8,1,1"])
def test_a_shortcut_that_is_broadcast_does_not_stop_the_fit(shape):
    proto = model(
        f"""g (float[N,8,6,6] x) => (float[N,8,6,6] y) {{
            mean = ReduceMean<axes=[{"0," * shape.startswith("1")}2,3]>(x)
            branch = Conv(x, w, b)
            s = Add(mean, branch)
            y = Relu(s)
        }}""",
        opset=17,
        w=(8, 8, 1, 1),
        b=8,
    )
    assert "cannot be paired" not in compiled(proto, weight_bits=4)[1].report.model_dump_json()


def test_an_error_that_a_relu_shuts_out_does_not_count():
    x = np.random.default_rng(0).normal(size=(1, 4000, 8)).astype(np.float32)
    weights = np.tile(np.float32([3, -2]), (1, 1, 4))
    exact = x @ weights.swapaxes(1, 2)
    y = np.where(exact > 0, exact, 2 * exact)  # off the line only where nobody sees it
    scale, zero = np.ones_like(weights), np.zeros(weights.shape, np.int8)
    quantizer = Quantizer(np.ones(1, np.float32), np.zeros(1, np.int8), -8, 7, True, 0, 0)

    def noise(opening):
        fit = refit(x.copy(), y.copy(), opening, weights, scale, zero, quantizer, [slice(0, 8)], True, True)
        got = x @ (fit.integers * fit.rescale[..., None]).swapaxes(1, 2) + fit.bias
        return np.mean((got.clip(0) - y.clip(0)) ** 2)

    assert noise(np.zeros_like(y)) < noise(None) / 4


def test_the_summary_is_not_flattered_by_a_layer_that_is_wider_than_its_data():
    proto = model("g (float[N,256] x) => (float[N,32] y) { y = Gemm<transB=1>(x, w, b) }", w=(32, 256), b=32)
    on_new_samples, result = compiled(proto, weight_bits=4)
    assert abs(result.report.sqnr_db - on_new_samples) < 1
    on_new_samples, result = compiled(proto, 64, weight_bits=4)
    assert abs(result.report.sqnr_db - on_new_samples) < 1
    on_new_samples, result = compiled(proto, 24, weight_bits=4)
    assert result.report.sqnr_db > on_new_samples + 1
    assert "fitted on" in result.report.verdict.reason


@pytest.mark.parametrize("side, padding", [(10, "NOTSET"), (12, "NOTSET"), (12, "SAME_UPPER"), (13, "NOTSET")])
def test_a_transposed_layer_with_an_output_shape_is_fitted_to_the_right_positions(side, padding):
    proto = model(
        f"""g (float[N,8,6,6] x) => (float[N,8,{side},{side}] y) {{
            y = ConvTranspose<strides=[2,2], output_shape=[{side},{side}], auto_pad="{padding}">(x, w, b)
        }}""",
        w=(8, 8, 3, 3),
        b=8,
    )
    refitted, result = compiled(proto, weight_bits=4)
    assert "cannot be paired" not in result.report.model_dump_json()
    assert refitted > compiled(proto, refit=False, weight_bits=4)[0] - 0.2  # white noise leaves nothing to gain
