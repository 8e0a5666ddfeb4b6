import subprocess
import sys

import numpy as np
import onnx
import pytest

import qcompiler as qc
from qcompiler.measure.tracer import Tracer
from tests.graphs import model, op_types, positive, run, samples, sqnr


def random(*shape, seed=0):
    return (np.random.default_rng(seed).normal(size=shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32)


def chain(layers=4, width=32):
    body = "\n".join(
        f"h{n} = Gemm<transB=1>(x{n}, w{n}, b{n})\n x{n + 1} = LeakyRelu<alpha=0.3>(h{n})" for n in range(layers)
    )
    weights = {f"w{n}": 1.35 * random(width, width, seed=n) for n in range(layers)}
    biases = {f"b{n}": random(width, seed=n) / 10 for n in range(layers)}
    text = f"g (float[N,{width}] x0) => (float[N,10] y) {{ {body}\n y = Gemm<transB=1>(x{layers}, last) }}"
    return model(text, last=(10, width), **weights, **biases)


BOXES, SCORES = 300 * random(4, 8, 3, 3), 0.3 * random(4, 8, 3, 3, seed=1)


def head():
    return model("g (float[N,8,8,8] x) => (float[N,8,6,6] y) { y = Conv(x, w) }", w=np.concatenate([BOXES, SCORES]))


def log_sum_exp():
    """No 8-bit grid holds `e`: it spans many powers of ten, and its logarithm is what counts."""
    text = """g (float[N,8,8,8] x) => (float[N,8,8,8] y) {
        a = Conv(x, w1)
        r = Relu(a)
        b = Conv(r, w2)
        s = Mul(b, k)
        e = Exp(s)
        c = Conv(e, w3)
        l = Log(c)
        d = Conv(l, w4)
        q = Relu(d)
        y = Conv(q, w5)
    }"""
    return model(text, w3=positive(8, 8, 1, 1), k=3.0, **dict.fromkeys(("w1", "w2", "w4", "w5"), (8, 8, 1, 1)))


def outputs(before, result, feeds=None):
    """Of the float model and the result, on new samples, as a user would run them."""
    feeds = samples(before, 256, seed=9) if feeds is None else feeds
    return run(before, feeds)[0], run(result.model, feeds, optimized=True)[0]


def remedies(result):
    return {repair.tensor: repair.remedy for repair in result.report.repairs}


def labelled(before, count=800):
    feeds = samples(before, count)
    return {**feeds, "labels": run(before, feeds)[0].argmax(1)}


def test_leaves_a_healthy_model_alone():
    before = chain(1)
    result = qc.quantize(before, samples(before, 128))
    assert result.model == qc.quantize(before, samples(before, 128), passes={"repair": False}).model
    assert not result.report.repairs
    assert not result.report.float_layers


def test_leaves_evenly_spread_noise_alone():
    before = chain(12)
    report = qc.quantize(before, samples(before, 128)).report
    assert report.sqnr_db < 30
    assert not report.float_layers
    assert sum(suspect.share for suspect in report.suspects) > 0.8


def test_rescales_scores_beside_boxes_and_says_so():
    before = head()
    want, plain = outputs(before, qc.quantize(before, samples(before), passes={"repair": False}))
    result = qc.quantize(before, samples(before))
    got = outputs(before, result)[1]
    assert sqnr(want[:, 4:], plain[:, 4:]) < 1
    assert min(sqnr(want[:, 4:], got[:, 4:]), sqnr(want[:, :4], got[:, :4])) > 30
    assert not result.report.float_layers
    assert "'y' caused 100% of the error: its channels are rescaled to one range" in str(result.report)


def test_splits_a_concat_whose_parts_would_share_a_range():
    text = "g (float[N,8,8,8] x) => (float[N,8,6,6] y) { a = Conv(x, u)\n b = Conv(x, v)\n y = Concat<axis=1>(a, b) }"
    before = model(text, u=BOXES, v=SCORES)
    result = qc.quantize(before, samples(before), target="qnnpack")
    assert list(remedies(result).values()) == ["its parts keep ranges of their own"]
    assert result.report.outputs[0].worst_channels_db > 30


def test_unclips_what_a_maximum_listens_for():
    text = "g (float[N,4,32,32] x) => (float[N,4,1,1] y) { a = Conv(x, w)\n y = GlobalMaxPool(a) }"
    before = model(text, w=(4, 4, 1, 1))
    result = qc.quantize(before, samples(before, 128), activation_bits=4, min_sqnr=18)
    assert remedies(result)["a"] == "its range now covers every value seen"
    assert sqnr(*outputs(before, result)) > 17


def loud_and_quiet():
    before = model("g (float[N,8,32] x) => (float[N,8,16] y) { h = MatMul(x, w)\n y = LpNormalization(h) }", w=(32, 16))
    return before, samples(before, 128)["x"] * np.geomspace(0.01, 1, 8, dtype=np.float32).repeat(16).reshape(-1, 1, 1)


def test_scales_at_run_time_where_samples_differ_in_size():
    before, data = loud_and_quiet()
    result = qc.quantize(before, data, passes={"balance_channels": False})
    assert remedies(result) == {"x": "its scale is now computed at run time"}
    assert "DynamicQuantizeLinear" in op_types(result.model)
    assert not result.report.float_layers
    assert sqnr(*outputs(before, result, {"x": data[:4]})) > 30


def test_widens_where_the_target_has_sixteen_bits():
    before, data = loud_and_quiet()
    result = qc.quantize(before, data, target="qnn-htp")
    assert set(remedies(result).values()) == {"it now has 16 bits"}
    assert result.report.sqnr_db > 30


def test_leaves_in_float_only_the_layer_that_nothing_else_helps():
    before = log_sum_exp()
    result = qc.quantize(before, samples(before, 128))
    assert remedies(result) == {"e": "it stays in float"}
    assert result.report.float_layers == ["c"]
    assert sqnr(*outputs(before, result)) > 30


def test_the_runtime_does_not_quantize_a_float_layer_between_integer_ones():
    text = "g (float[N,8,4,4] x) => (float[N,8,4,4] y) { a = Conv(x, u)\n b = Conv(a, v)\n y = Conv(b, w) }"
    u, v = random(8, 8, 1, 1, seed=2), random(8, 8, 1, 1)
    u[0], v[:, 0] = 0, 1e3  # large weights on a dead channel, beside which the rest would round to zero
    before = model(text, u=u, v=v, w=(8, 8, 1, 1))
    result = qc.quantize(before, samples(before), rules=[{"select": "b", "quantize": False}])
    assert result.report.float_layers == ["b"]
    assert sqnr(*outputs(before, result)) > 28


@pytest.mark.parametrize("activation", ["Relu", "Tanh", "Sigmoid"])
def test_a_gemm_before_a_float_activation_keeps_its_integer_kernel(activation):
    text = f"g (float[N,32] x) => (float[N,8] y) {{ a = Gemm<transB=1>(x, w, b)\n r = {activation}(a)\n y = Sin(r) }}"
    before = model(text, w=(8, 32), b=8)
    result = qc.quantize(before, samples(before))
    assert not result.report.float_layers
    assert not result.report.violations
    assert sqnr(*outputs(before, result)) > 30


def test_warns_with_the_worst_tensor_where_the_target_has_no_remedy():
    report = qc.quantize(head(), samples(head()), target="pot").report
    assert not report.repairs
    assert any("The worst tensor is 'y' at node 'y' (100% of the error)" in text for text in report.warnings)


def test_a_width_that_was_asked_for_stands_without_a_floor():
    before = chain()
    report = qc.quantize(before, samples(before, 128), weight_bits=2).report
    assert all(layer.weights.startswith("int2") for layer in report.layers)
    assert any("far from the float model" in text and "The worst tensors are 'w" in text for text in report.warnings)


def test_a_floor_that_holds_changes_nothing():
    before = chain()
    free = qc.quantize(before, samples(before, 256), weight_bits=4, min_sqnr=0).report
    report = qc.quantize(before, samples(before, 256), weight_bits=4, min_sqnr=free.sqnr_db - 0.1).report
    assert (report.held_out, report.samples, report.repairs, report.sqnr_db) == (True, 64, (), free.sqnr_db)
    assert "The quality floor holds" in str(report)


def test_reaches_a_floor_with_little_in_float_and_few_runs(monkeypatch):
    before, traces = chain(10), []
    free = qc.quantize(before, samples(before, 256), min_sqnr=0)
    start = free.report.sqnr_db
    monkeypatch.setattr(Tracer, "trace", lambda *given, real=Tracer.trace: traces.append(1) or real(*given))
    result = qc.quantize(before, samples(before, 256), min_sqnr=start + 1)
    assert result.report.sqnr_db >= start + 1
    assert sqnr(*outputs(before, result)) > sqnr(*outputs(before, free))
    assert 1 <= len(result.report.float_layers) <= 3
    assert 0 < len(traces) < 60


@pytest.mark.parametrize("target", ["ort-cpu", "pot"])
def test_reaches_a_floor_by_widening_some_four_bit_weights(target):
    before = chain()
    options = {"weight_bits": 4, "target": target}
    floor = qc.quantize(before, samples(before, 256), min_sqnr=0, **options).report.sqnr_db + 2
    report = qc.quantize(before, samples(before, 256), min_sqnr=floor, **options).report
    assert report.sqnr_db >= floor
    assert {layer.weights[:4] for layer in report.layers} == {"int4", "int8"}
    assert not report.float_layers
    assert not report.violations


def test_max_drop_holds_on_the_held_out_labels():
    before = chain()
    report = qc.quantize(before, labelled(before), weight_bits=2, max_drop=6).report
    assert (report.samples, report.float_score) == (200, 100)
    assert report.score >= 94
    assert not report.float_layers
    assert len({repair.tensor for repair in report.repairs}) == len(report.repairs) > 0


def test_a_metric_sees_only_the_held_out_samples():
    before, counts = chain(), set()

    def accuracy(found, labels):
        counts.add(len(labels))
        return float(np.mean(found["y"].argmax(1) == labels))

    report = qc.quantize(before, labelled(before), weight_bits=2, max_drop=0.1, metric=accuracy).report
    assert report.score >= 0.9
    assert report.repairs
    assert counts == {200}


def test_max_drop_repairs_a_model_that_gives_only_classes():
    before = chain(2)
    data = labelled(before, 400)
    before.graph.node.append(onnx.helper.make_node("ArgMax", ["y"], ["class"], axis=1, keepdims=0))
    before.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("class", onnx.TensorProto.INT64, ["N"]))
    report = qc.quantize(before, data, weight_bits=2, max_drop=5).report
    assert report.score >= 95
    assert report.repairs


def test_the_float_model_is_no_answer_to_a_floor():
    with pytest.raises(
        qc.RequirementError, match=r"best reached, on 16 held-out samples, is [345]\d\.\d dB \(floor 99"
    ):
        qc.quantize(chain(), samples(chain()), min_sqnr=99)


def test_an_unreachable_floor_ends_with_status_3_and_no_file(tmp_path):
    onnx.save(head(), tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", **samples(head()))
    arguments = "quantize model.onnx --data data.npz -o out.onnx --target pot --min-sqnr 30"
    done = subprocess.run([sys.executable, "-m", "qcompiler", *arguments.split()], cwd=tmp_path, capture_output=True)
    said = " ".join(done.stderr.decode().split())
    assert done.returncode == 3
    assert "0.0 dB (floor 30)" in said
    assert "The worst tensor is 'y'" in said
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.npz", "model.onnx"]


@pytest.mark.parametrize("options", [{}, {"weight_bits": 4}])
def test_takes_back_the_repairs_that_a_floor_does_without(options, monkeypatch):
    before = chain(10)
    data = samples(before, 256)
    floor = qc.quantize(before, data, min_sqnr=0, **options).report.sqnr_db + 1
    monkeypatch.setattr("qcompiler.passes.repair.share_to_remove", lambda *_: 0.8)  # far more than is needed
    thrifty = qc.quantize(before, data, min_sqnr=floor, **options).report
    monkeypatch.setattr("qcompiler.passes.repair.drop_in_turn", lambda *_: None)
    lavish = qc.quantize(before, data, min_sqnr=floor, **options).report

    def given_up(report):
        return sum(not layer.integer_kernel or bool(options and "int4" not in layer.weights) for layer in report.layers)

    assert floor <= thrifty.sqnr_db < lavish.sqnr_db
    assert set(thrifty.repairs) < set(lavish.repairs)
    assert 0 < given_up(thrifty) < given_up(lavish)


@pytest.mark.parametrize(("channels", "goes_along"), [(3, True), (8, False)])
def test_an_images_first_layer_is_not_left_alone_on_integers(channels, goes_along):
    text = f"""g (float[N,{channels},8,8] x) => (float[N,8,8,8] y) {{
        [stem] b = Conv(x, w1)
        e = Exp(b)
        c = Conv(e, w2)
        l = Log(c)
        [mid] d = Conv(l, w3)
        q = Relu(d)
        [last] y = Conv(q, w4)
    }}"""
    weights = {"w1": 3 * random(8, channels, 1, 1), "w2": np.eye(8, dtype=np.float32)[..., None, None]}
    weights |= dict.fromkeys(("w3", "w4"), (8, 8, 1, 1))
    result = qc.quantize(before := model(text, **weights), samples(before, 256))
    assert ("stem" in result.report.float_layers) == goes_along
    assert {"mid", "last"}.isdisjoint(result.report.float_layers)
    assert sqnr(*outputs(before, result)) > 20
    assert all(layer.weights for layer in result.report.layers) and not result.report.violations
