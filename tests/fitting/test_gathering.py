"""A plain compile of a large model reads few samples, in one run, and builds few sessions."""

from dataclasses import replace

import numpy as np
import onnxruntime as ort
import pytest

import qcompiler as qc
from qcompiler.fitting.gathering import Gathering
from qcompiler.job import job
from qcompiler.measure import original
from tests.graphs import apply, constants, model, run, samples, sqnr
from tests.plans import activation_ranges


@pytest.fixture(autouse=True)
def all_are_large(monkeypatch):
    monkeypatch.setattr(original, "_SMALL_BYTES", 0)


@pytest.fixture
def reads(monkeypatch):
    """The number of samples in each run over the data."""
    found, real = [], job.observe
    monkeypatch.setattr(job, "observe", lambda *given, **more: found.append(len(given[1])) or real(*given, **more))
    return found


@pytest.fixture
def sessions(monkeypatch):
    made, real = [], ort.InferenceSession
    monkeypatch.setattr(ort, "InferenceSession", lambda *given, **more: made.append(1) or real(*given, **more))
    return made


def uneven(middle="Relu(a)"):
    gains = np.geomspace(1, 40, 16, dtype=np.float32)
    random = np.random.default_rng(0)
    return model(
        f"""g (float[N,4,8,8] x) => (float[N,8,8,8] y) {{
            a = Conv<pads=[1,1,1,1]>(x, w, b)  r = {middle}  y = Conv(r, v) }}""",
        w=(random.normal(size=(16, 4, 3, 3)) / 6 * gains[:, None, None, None]).astype(np.float32),
        b=2 * gains,
        v=(random.normal(size=(8, 16, 1, 1)) / 4 / gains[:, None, None]).astype(np.float32),
    )


def test_one_run_over_a_part_of_the_samples_gives_a_good_model(reads, sessions):
    result = qc.quantize(proto := uneven(), samples(proto, 256))
    assert len(sessions) <= 6
    assert len(reads) == 1 and reads[0] <= 130
    fresh = samples(proto, 256, seed=7)
    plain = qc.quantize(proto, samples(proto, 256), passes={"balance_channels": False, "repair": False})
    balanced, unbalanced = (sqnr(run(proto, fresh)[0], run(each.model, fresh)[0]) for each in (result, plain))
    assert balanced > max(unbalanced + 6, 35)


@pytest.mark.parametrize("middle", ["Relu(a)", "Abs(a)"])
def test_statistics_follow_the_gains_as_a_second_run_would_find_them(middle):
    class Again(qc.Pass):
        def run(self, program, context):
            first = context.cache["calibrate"]
            (second := Gathering(first.first, None, first.block)).read(
                program, replace(context, histograms={}, moments={})
            )
            assert any(each.kind == "changed" and each.stage == "balance_channels" for each in context.log.events)
            for name, wanted in second.histograms.items():
                got = context.histograms[name]
                assert got.high == pytest.approx(wanted.high * wanted.growth, rel=0.15)
                powers = [np.average(values**2, weights=counts) for values, counts in (got.points(), wanted.points())]
                assert powers[0] == pytest.approx(powers[1], rel=0.05)
            for key, wanted in second.moments.items():
                assert wanted.usable and context.moments[key].usable
                np.testing.assert_allclose(context.moments[key].mean, wanted.mean, rtol=1e-3, atol=1e-4)
                np.testing.assert_allclose(
                    context.moments[key].covariance(0), wanted.covariance(0), rtol=1e-2, atol=1e-3
                )

    pipeline = qc.default_pipeline()
    qc.run_passes([*pipeline[: pipeline.index("fit_ranges")], Again()], proto := uneven(middle), samples(proto, 256))


def test_ranges_that_still_grow_make_it_read_on(reads):
    data = samples(proto := uneven(), 256)
    data["x"] *= np.exp(2 * np.random.default_rng(0).normal(size=(256, 1, 1, 1))).astype(np.float32)
    qc.quantize(proto, data, passes={"repair": False})
    assert (len(reads), sum(reads)) == (2, 192)


@pytest.mark.parametrize("place", [3, 100, 201])
def test_the_sample_with_the_largest_input_is_always_read(place):
    data = samples(proto := uneven(), 256)
    data["x"][place] *= 2
    steps = qc.default_pipeline(passes={"balance_channels": False, "repair": False})
    assert activation_ranges(qc.run_passes(steps, proto, data))["x"][1] > 5


@pytest.mark.parametrize("options", [{"weight_bits": 4}, {"activation_search": "minmax"}])
def test_all_is_read_where_more_is_at_stake(reads, options):
    qc.quantize(proto := uneven(), samples(proto, 256), **options)
    assert 192 in reads


def test_constants_that_do_not_wait_for_each_other_share_a_session(sessions):
    lines = " ".join(f"n{i} = Neg(c{i}) m{i} = Abs(n{i})" for i in range(20))
    text = f"g (float[N,4] x) => (float[N,4] y) {{ {lines} y = Sum(x, {', '.join(f'm{i}' for i in range(20))}) }}"
    after = apply([], model(text, **{f"c{i}": np.full(4, -i - 1, np.float32) for i in range(20)}))
    assert constants(after)["m7"].tolist() == [8] * 4
    assert len(sessions) <= 4
