"""The budget latency=float. The clock is replaced by one that reads the model, so the machine's load has no say."""

from functools import partial

import numpy as np
import onnx
import pytest

import qcompiler as qc
from qcompiler.ir.model import Model
from qcompiler.job.verification import Verified
from qcompiler.qdq.emit import emit
from qcompiler.qdq.lift import lift
from qcompiler.runtime.profiling import node_times_ms
from qcompiler.runtime.session import Session
from qcompiler.runtime.speed import integer_layers
from qcompiler.search import latency_budget
from qcompiler.search.float_regions import widening
from tests.graphs import model, samples
from tests.networks import QUICK, compiled, residual

LAYERS = ["stem", "wide", "back", "head"]


@pytest.fixture
def clock(monkeypatch):
    """A layer takes 1 ms in float, and on integers what is set here. Only the whole shows the two overheads."""
    settings = dict.fromkeys(LAYERS, 3.0) | {"mixed": 0.0, "always": 0.0}

    def layer_times(model):
        integer = integer_layers(model)
        return {name: settings[name] if name in integer else 1.0 for name in LAYERS}

    def latencies(sessions, feeds, seconds):
        times = list(layer_times(sessions[0]).values())
        return [sum(times) + settings["always"] + settings["mixed"] * (0 < times.count(1.0) < 4), 4.0]

    def profile(model, feeds, owners, whole):
        return dict.fromkeys(owners.values(), 0.0) | layer_times(model)

    monkeypatch.setattr(latency_budget, "Session", lambda model: model)
    monkeypatch.setattr(latency_budget, "latencies_ms", latencies)
    monkeypatch.setattr(latency_budget, "node_times_ms", profile)
    return settings


def raced(**options):
    return compiled(residual(), **{"budget": "latency=float"} | options)


def on_integers(result):
    return [layer.name for layer in result.report.layers if layer.integer_kernel]


def ops_as_run(proto, folder):
    Session(Model.from_proto(proto), optimized_to=folder / "optimized.onnx")
    return {node.op_type for node in onnx.load(folder / "optimized.onnx", load_external_data=False).graph.node}


def test_where_integers_win_it_is_the_plain_compile(clock):
    clock.update(dict.fromkeys(LAYERS, 0.5))
    result = raced()
    assert result.model == compiled(residual()).model
    assert [(each.asked, each.used, each.limit) for each in result.report.budgets] == [("float", 2, 4.2)]


def test_it_searches_no_widths_and_so_keeps_repair():
    config = qc.Config(budget="latency=Float")
    assert not (config.searches or config.is_narrow or config.spends or config.candidates("weight"))
    assert qc.Config(budget="latency=float,weights=4bits").searches


@pytest.mark.parametrize("winners", [["back", "head"], ["stem", "wide"], ["stem", "back"]])
def test_regions_where_integers_lose_run_in_float(clock, winners):
    clock.update(dict.fromkeys(winners, 0.25))
    result = raced()
    assert on_integers(result) == winners
    assert {layer.reason for layer in result.report.layers} == {None, "its region is faster in float"}
    assert result.report.budgets[0].used == 2.5
    assert [layer.weight_bits for layer in qc.inspect(result.model).layers] == [8] * 4
    assert not result.report.violations


def test_the_whole_has_the_last_word_and_a_saved_choice_is_replayed(clock, tmp_path):
    clock.update(back=0.25, head=0.25, mixed=2.0)
    result = raced(save_config=tmp_path / "saved.toml")
    assert on_integers(result) == []
    assert result.report.budgets[0].used == 4
    clock["mixed"] = 0.0
    assert compiled(residual(), config=tmp_path / "saved.toml").model == result.model


def test_a_clock_that_nothing_satisfies_gives_a_warning_and_no_claim(clock):
    clock["always"] = 1.0
    result = raced()
    assert on_integers(result) == [] and not result.report.budgets
    assert any("not confirmed: the result took 5 ms, where 4.2 ms" in text for text in result.report.warnings)


def test_a_rule_stands(clock):
    assert on_integers(raced(rules=[{"select": "wide", "activation_bits": 8}])) == ["wide"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"min_sqnr": 20},
        {"weight_bits": 4, "effort": "fast"},
        {"weight_bits": 4, "weight_method": "symmetric_codebook", "effort": "fast"},
        {"budget": "latency=float,weights=6bits", **QUICK},
    ],
)
def test_weights_are_folded_at_load_and_still_read_as_integers(clock, options, tmp_path):
    result = raced(**options)
    assert not ops_as_run(result.model, tmp_path) & {"Cast", "Mul", "Gather", "DequantizeLinear", "QuantizeLinear"}
    program = lift(Model.from_proto(result.model))
    assert len(program.plan.of("weight")) == 4 and program.plan.folded == set(LAYERS)
    assert max(layer.weight_bits for layer in qc.inspect(result.model).layers) == options.get("weight_bits", 8)
    program.plan.folded.clear()
    feeds = samples(residual(), 4)
    folded, plain = (Session(each, "exact").run(feeds)[0] for each in (Model.from_proto(result.model), emit(program)))
    np.testing.assert_allclose(folded, plain, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("axis", "shape"), [(0, (6,)), (1, (4,)), (0, ())])
def test_zero_points_and_axes_survive_the_folded_form(axis, shape):
    random = np.random.default_rng(0)
    source = model(
        f"""g (float[N,6] x) => (float[N,4] y) {{
        w = DequantizeLinear<axis={axis}>(q, s, z)  [layer] y = MatMul(x, w) }}""",
        q=random.integers(0, 256, (6, 4)).astype(np.uint8),
        s=np.asarray(random.uniform(0.1, 1, shape), np.float32),
        z=np.asarray(random.integers(1, 256, shape), np.uint8),
    )
    program, feeds = lift(Model.from_proto(source)), samples(source, 4)
    program.plan.folded.add("layer")
    folded = emit(program)
    assert "DequantizeLinear" not in {node.op_type for node in folded.proto.graph.node}
    want, got = (Session(each, "exact").run(feeds)[0] for each in (Model.from_proto(source), folded))
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-3)
    (before,), (after,) = program.plan.of("weight"), lift(folded).plan.of("weight")
    assert before.quantizer.same_grid(after.quantizer) and before.axis == after.axis
    np.testing.assert_array_equal(before.integers, after.integers)


def test_other_commands_take_the_result(clock, tmp_path):
    proto, result = residual(), raced()
    data = samples(proto, 64)
    assert any("4 quantizers, which are kept" in text for text in qc.quantize(result.model, data).report.notes)
    trained = qc.finetune(result.model, data, teacher=proto, epochs=1)
    assert lift(Model.from_proto(trained.model)).plan.folded == set(LAYERS)
    qc.compare(proto, result.model, data)
    qc.export(result.model, data=data, output=tmp_path / "out.tflite")


def test_the_warning_about_a_slow_result_names_it(monkeypatch):
    monkeypatch.setattr(Verified, "is_slower", True)
    assert any("--budget latency=float" in text for text in compiled(residual(), effort="fast").report.warnings)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "pot"}, "this machine's ONNX Runtime"),
        ({"passes": {"choose_regions": False}}, "lacks 'choose_regions'"),
        ({"float_nodes": ["stems"]}, "Did you mean 'stem'"),
        ({"float_nodes": ["stem"], "budget": None}, "give that budget"),
        ({"weight_bits": "4,8"}, "other than latency=float"),
        ({"budget": "weights=float"}, "above zero"),
    ],
)
def test_what_cannot_be_done_is_refused(options, message):
    with pytest.raises(qc.ConfigError, match=message):
        raced(**options)


def test_a_small_gain_is_not_worth_its_borders_and_regions_only_widen():
    integer_ms = np.array([3, 0.99, 3, 0.8, 0.8, 0.8, 3, 0.1, 0.1])
    found = [np.flatnonzero(each).tolist() for each in widening(integer_ms, np.ones(9), np.ones(9))]
    assert found == [[0, 1, 2, 6], [0, 1, 2, 3, 4, 5, 6]]


def test_kernels_of_no_owner_count_towards_the_whole():
    proto = model("g (float[N,64] x) => (float[N,64] y) { [first] a = Sin(x) y = Cos(a) }")
    times = [
        node_times_ms(Model.from_proto(proto), samples(proto, 64), {"none": "all"}, each) for each in (False, True)
    ]
    assert times[0]["all"] == 0 < times[1]["all"]


def test_a_mul_that_served_integers_goes_where_its_convolution_runs_in_float():
    random, loud = np.random.default_rng(0), np.where(np.arange(64) == 3, 60, 1)[:, None, None]
    text = "g (float[N,64,2,2] x) => (float[N,32,2,2] y) { t = Sin(x)  s = Mul(x, t)  [layer] y = Conv(s, w) }"
    proto = model(text, w=(random.normal(size=(32, 64, 1, 1)) / loud).astype(np.float32))
    compiled = partial(qc.quantize, proto, random.normal(size=(200, 64, 2, 2)) * loud, budget="latency=float")
    _, in_float = results = compiled(float_nodes=()), compiled(float_nodes=("layer",))
    assert [sum(n.output[0].endswith("_balanced") for n in each.model.graph.node) for each in results] == [1, 0]
    unbalanced = compiled(float_nodes=("layer",), passes={"balance_channels": False})
    assert in_float.report.sqnr_db == pytest.approx(unbalanced.report.sqnr_db, abs=1)
