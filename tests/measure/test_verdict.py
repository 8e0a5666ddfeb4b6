"""Each kind of output is judged as what it is, on samples that nothing was fitted to."""

import numpy as np
import pytest

import qcompiler as qc
from qcompiler.ir.masks import masked
from qcompiler.measure.errors import noise_share
from qcompiler.measure.quality import Scorecard
from qcompiler.measure.readings import reading_of
from qcompiler.measure.verdict import verdict_on
from tests.graphs import model, run, samples, sqnr


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def measured(labels=None, **pairs):
    wanted, got = zip(*pairs.values(), strict=True)
    card = Scorecard([reading_of(name, [want], labels) for name, want in zip(pairs, wanted, strict=True)])
    card.update(wanted, got, len(wanted[0]), labels)
    return card.result()


def noisy(x, level, squash=lambda x: x):
    return squash(x), squash(x + level * normal(*x.shape, seed=9))


def unit(x):
    return x / np.linalg.norm(x, axis=1, keepdims=True)


TEXT = 8 * normal(64, 1, 16, 16) - 10  # a sparse mask's logits
SCENE = 4 * normal(64, 3, 8, 8) + np.float32([6, 0, 0])[:, None, None]


@pytest.mark.parametrize(
    ("name", "make", "kind", "leads"),
    [
        ("logits", lambda level: noisy(normal(400, 10), level), "classes", "agreement"),
        ("y", lambda level: noisy(3 * normal(400, 10), 3 * level, softmax), "classes", "agreement"),
        ("y", lambda level: noisy(12 * normal(400, 1), 12 * level, sigmoid), "probability", "agreement"),
        ("y", lambda level: noisy(TEXT, 8 * level, sigmoid), "map", "overlap"),
        ("y", lambda level: noisy(SCENE, 4 * level, lambda x: softmax(x, 1)), "map", "overlap"),
        ("y", lambda level: noisy(normal(400, 64), level, unit), "embedding", "cosine"),
        ("y", lambda level: noisy(normal(400, 3) + np.float32([8, 0, -1]), 3 * level), "values", "SQNR"),
        ("y", lambda level: noisy(normal(400, 1) + 300, level), "values", "SQNR"),
    ],
)
def test_an_output_is_judged_as_what_it_is(name, make, kind, leads):
    fine, ruined = (measured(**{name: make(level)}) for level in (0.02, 1.0))
    assert fine.outputs[0].kind == kind
    assert fine.outputs[0].headline.startswith(leads)
    assert (verdict_on(fine).level, verdict_on(ruined).level) == ("good", "poor")


def test_a_regression_has_no_agreement():
    assert measured(y=noisy(normal(400, 3) + np.float32([8, 0, -1]), 1)).outputs[0].agreement is None


def test_a_mask_that_overlaps_is_good_whatever_its_sqnr():
    want = sigmoid(4 * TEXT)
    quality = measured(y=(want, np.where(want > 0.5, 0.85 * want + 0.075, want)))
    assert quality.outputs[0].sqnr_db < 24
    assert verdict_on(quality).level == "good"


@pytest.mark.parametrize("order", [("logits", "b"), ("b", "logits")])
def test_the_worst_output_decides_wherever_it_stands(order):
    pairs = {"logits": noisy(normal(400, 4), 0.01), "b": noisy(normal(400, 1), 1)}
    verdict = verdict_on(measured(**{name: pairs[name] for name in order}))
    assert verdict.level == "poor"
    assert "'b'" in verdict.reason


@pytest.mark.parametrize("name", ["logits", "y"])
def test_an_offset_does_not_hide_a_collapse(name):
    quality = measured(**{name: noisy(normal(400, 10) + 1000, 2)})
    assert quality.outputs[0].sqnr_db > 50
    verdict = verdict_on(quality)
    assert verdict.level == "poor"
    assert float(verdict.paste.split()[1]) > 80


def test_few_samples_cannot_decide():
    want = 5 * np.eye(8, dtype=np.float32)
    verdict = verdict_on(measured(logits=noisy(want, 0.3)))
    assert verdict.level == "check it"
    assert "8 samples cannot tell" in verdict.reason


def test_the_intervals_hold_the_true_figures_as_often_as_they_say():
    want = normal(64 * 200, 10) * np.exp(0.3 * normal(64 * 200, 1, seed=1))
    got = want + 0.1 * normal(*want.shape, seed=2) * np.exp(0.3 * normal(64 * 200, 1, seed=3))
    (true,) = measured(logits=(want, got)).outputs
    parts = [measured(logits=pair).outputs[0] for pair in zip(np.split(want, 200), np.split(got, 200), strict=True)]
    assert 0.9 < np.mean([each.interval[0] <= true.agreement <= each.interval[1] for each in parts]) < 0.995
    assert 0.9 < np.mean([each.sqnr_interval[0] <= true.sqnr_db <= each.sqnr_interval[1] for each in parts]) < 0.995


def test_both_models_get_the_float_model_s_threshold():
    want = np.linspace(0.001, 0.999, 100, dtype=np.float32)[:, None]
    quality = measured((want[:, 0] > 0.5).astype(int), y=(want, want + 0.002))
    assert (quality.float_score, quality.score) == (100, 100)


@pytest.mark.parametrize("value", [-1e4, -1e9, np.finfo(np.float32).min, -np.inf])
def test_every_exporter_s_mask_is_no_signal(value):
    want, got = (np.where(np.arange(8) > 5, np.float32(value), each) for each in noisy(normal(64, 8), 0.1))
    assert noise_share(want, got) == pytest.approx(0.01, rel=0.2)
    assert noise_share(want, np.where(masked(want), 0, want)) > 1


def test_large_negative_signal_is_no_mask():
    assert not masked(5e4 * normal(64, 8)).any()
    assert not masked(np.c_[normal(64, 4), -5e3 + 500 * normal(64, 1)]).any()


def classifier(classes=12):
    text = f"g (float[N,32] x) => (float[N,{classes}] y) {{ h = Gemm(x, w)  r = Relu(h)  y = Gemm(r, v) }}"
    v = normal(64, classes, seed=1) / 8
    return model(text, w=normal(32, 64) / 6, v=v - v.mean(0))


@pytest.mark.parametrize(
    ("relabel", "message"),
    [
        (lambda classes: classes + 1, "has the label 12"),
        (lambda classes: np.random.default_rng(0).permutation(classes), "no better than chance"),
        (lambda classes: np.argsort(sorted(range(12), key=str))[classes], "chance|numbered otherwise"),
        (lambda classes: np.where(classes < 6, classes, 17 - classes), "numbered otherwise"),
    ],
)
def test_wrong_labels_never_let_a_drop_hold(relabel, message):
    data = samples(proto := classifier(), 600)
    labelled = data["x"], relabel(run(proto, data)[0].argmax(1))
    with pytest.raises(qc.DataError, match=message):
        qc.quantize(proto, labelled, max_drop=1)
    assert "labels" in qc.quantize(proto, labelled).report.warning_kinds.values()


@pytest.mark.parametrize("count", [32, 200])
def test_the_figures_are_those_of_new_data(count):
    text = "g (float[N,256] x) => (float[N,10] y) { h = Gemm(x, w)  r = Relu(h)  y = Gemm(r, v) }"
    proto = model(text, w=normal(256, 256) / 16, v=normal(256, 10, seed=1) / 16)
    result, fresh = qc.quantize(proto, samples(proto, count), weight_bits=4), samples(proto, 2000, seed=5)
    low, high = result.report.outputs[0].sqnr_interval
    assert result.report.held_out
    assert low < sqnr(run(proto, fresh)[0], run(result.model, fresh)[0]) < high < low + 5


def test_too_few_samples_to_hold_out_are_never_good():
    verdict = qc.quantize(proto := classifier(), samples(proto, 24)).report.verdict
    assert verdict.level == "check it"
    assert "fitted on" in verdict.reason


def test_a_floor_is_vouched_for_by_samples_that_chose_nothing():
    seen = []

    class Spy(qc.Pass):
        def run(self, program, context):
            parts = (context.samples.fitting, context.samples.judging, context.samples.vouching)
            seen.extend(set(part.numbers) for part in parts)

    report = qc.quantize(
        proto := classifier(), samples(proto, 400), min_sqnr=20, pipeline=[*qc.default_pipeline(), Spy()]
    ).report
    assert (list(map(len, seen)), len(set.union(*seen)), report.samples) == ([200, 100, 100], 400, 100)


def test_heavy_tails_put_the_figures_in_doubt():
    heavy = np.random.default_rng(0).standard_t(3, (200, 32)).astype(np.float32)
    assert "heavy tails" in qc.quantize(classifier(), heavy, min_sqnr=20).report.verdict.reason
    assert "heavy tails" not in qc.quantize(classifier(), normal(200, 32), min_sqnr=20).report.verdict.reason


def test_compare_gives_the_verdict_that_quantize_gave():
    data = samples(proto := classifier(), 400)
    for bits, level in ((8, "good"), (2, "poor")):
        result = qc.quantize(proto, (data["x"], run(proto, data)[0].argmax(1)), weight_bits=bits)
        other = samples(proto, 400, seed=3)
        found = qc.compare(proto, result, (other["x"], run(proto, other)[0].argmax(1)))
        assert (result.report.verdict.level, found.verdict.level) == (level, level)
        assert str(result).startswith(f"Verdict  {level.upper()}")
