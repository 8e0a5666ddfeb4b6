import numpy as np
import pytest

import qcompiler as qc
from qcompiler.passes import search_bits
from qcompiler.passes.search_bits import SearchBits
from qcompiler.search import search_space
from tests.graphs import constants, model, samples
from tests.networks import QUICK, branches, compiled, residual

JOINT = {"target": "pot", "weight_bits": "2-8", "activation_bits": "2-8"}
THREE = {"weight_bits": (2, 4, 8), "budget": "weights=4.7bits"}  # room for one of each
SHARES = {"activations": ("activation_bytes", 60), "total": ("total_bytes", 60), "bops": ("bops", 40)}


def weight_bits(result):
    return [layer.weight_bits for layer in qc.inspect(result.model).layers]


@pytest.mark.parametrize(
    "sensitivity",
    ["hessian", "measured", {"distance": "cosine"}, {"distance": "kl"}, {"weighting": "hessian"}],
    ids=str,
)
def test_bits_go_where_they_matter(sensitivity):
    result = compiled(branches(), sensitivity=sensitivity, effort="fast", **THREE)
    assert weight_bits(result) == [2, 8, 4]
    (budget,) = result.report.budgets
    assert (budget.used, budget.limit) == (pytest.approx(14 / 3), 4.7)


def recorded_costs(monkeypatch, proto, **options):
    seen, costs = [], search_space.costs
    with monkeypatch.context() as patch:
        patch.setattr(search_space, "costs", lambda *arguments: seen.append(costs(*arguments)) or seen[-1])
        steps = qc.default_pipeline(**options)
        steps = [*steps[: steps.index("search_bits")], SearchBits(trials=0)]
        qc.run_passes(steps, proto, samples(proto, 256), **options)
    return seen[0]


def test_estimated_costs_are_near_the_measured_ones(monkeypatch):
    options = {"target": "pot", "weight_bits": (4, 6), "activation_bits": (4, 6), "budget": "bops=40%"}
    estimated = recorded_costs(monkeypatch, residual(), **options)
    measured = recorded_costs(monkeypatch, residual(), sensitivity="measured", **options)
    assert len(estimated) == 2 * (4 + 6)
    assert np.abs(np.log(estimated / measured)).max() < np.log(2.5)


def test_inner_points_count_by_their_weighting(monkeypatch):
    costs = {
        name: recorded_costs(monkeypatch, branches(), sensitivity={"weighting": name}, **THREE)[::3]
        for name in ("last", "even", "depth")
    }
    assert costs["last"][0] < 1e-3 * costs["last"][1]  # the first layer hardly reaches the output,
    assert costs["even"][0] == pytest.approx(costs["even"][2], rel=0.3)  # but is as far off as any where it stands
    assert costs["depth"][0] == pytest.approx(costs["depth"][2] / 3, rel=0.3)


def test_the_users_metric_decides():
    proto = model(
        "g (float[N,32] x) => (float[N,32] a, float[N,32] b) { a = MatMul(x, v) b = MatMul(x, w) }",
        v=(32, 32),
        w=(32, 32),
    )
    for name, widths in (("a", [8, 2]), ("b", [2, 8])):

        def metric(want, got, name=name):
            return np.abs(want[name] - got[name]).mean()

        result = compiled(proto, weight_bits=(2, 4, 8), budget="weights=5bits", sensitivity=metric, effort="fast")
        assert weight_bits(result) == widths
    with pytest.raises(qc.ConfigError, match="sensitivity function failed with KeyError"):
        compiled(proto, budget="weights=5bits", sensitivity=lambda want, got: want["c"])


def test_without_torch_sensitivity_is_measured(monkeypatch):
    monkeypatch.setattr(search_space, "_has_torch", lambda: False)
    result = compiled(branches(), effort="fast", **THREE)
    assert weight_bits(result) == [2, 8, 4]
    assert any("measured layer by layer" in note for note in result.report.notes)


@pytest.mark.parametrize("keys", [["activations"], ["total"], ["bops"], list(SHARES)], ids="+".join)
def test_budgets_hold_when_the_file_is_counted_again(keys):
    whole = qc.inspect(compiled(residual(), target="pot", effort="fast").model).total
    result = compiled(residual(), budget={key: f"{SHARES[key][1]}%" for key in keys}, effort="fast", **JOINT)
    found = qc.inspect(result.model).total
    shares = [100 * getattr(found, SHARES[key][0]) / getattr(whole, SHARES[key][0]) / SHARES[key][1] for key in keys]
    assert 0.9 < max(shares) <= 1
    assert [each.used for each in result.report.budgets] == [getattr(found, SHARES[key][0]) for key in keys]
    assert not qc.check(result.model, "pot")
    if keys == ["activations"]:  # nothing else is constrained
        assert found.mean_weight_bits == result.report.widths["y"] == 8


def test_never_worse_than_the_uniform_width_that_fits():
    uniform = compiled(residual(), weight_bits=4)
    assert compiled(residual(), weight_bits=(2, 4, 8), budget="weights=4bits").report.sqnr_db >= uniform.report.sqnr_db
    assert compiled(residual(), budget="weights=5bits").report.sqnr_db > uniform.report.sqnr_db


def events(result, subject):
    return [event.text for event in result.report.events if event.subject == subject]


@pytest.mark.parametrize("misled", [False, True])
def test_a_large_models_solution_and_uniform_width_are_both_finished_and_the_better_wins(monkeypatch, misled):
    monkeypatch.setattr(search_bits, "_SMALL_MACS", 0)
    if misled:  # the branch that matters most seems to matter least
        monkeypatch.setattr(search_space, "costs", lambda *_: np.array([9, 1, 0, 0.1, 0.01, 0, 9, 1, 0]))
    result = compiled(branches(), **THREE)
    assert weight_bits(result) == ([4, 4, 4] if misled else [2, 8, 4])
    assert len(events(result, "finalist")) == 2 and not events(result, "trial")


def test_a_mixed_choice_that_seems_a_little_worse_than_the_uniform_one_is_measured(monkeypatch):
    monkeypatch.setattr(search_bits, "_SMALL_MACS", 0)
    monkeypatch.setattr(search_space, "costs", lambda *_: np.array([1.3, 0.1, 0, 12, 1, 0, 6, 0.5, 0]))
    assert weight_bits(compiled(branches(), **THREE)) == [2, 8, 4]


def test_rules_stand():
    rules = [{"select": {"name": "layer0"}, "weight_bits": 8}]
    assert weight_bits(compiled(branches(), rules=rules, **THREE, **QUICK)) == [8, 4, 2]
    rules = [{"select": {"name": "wide"}, "activation_bits": 8}]
    with pytest.raises(qc.RequirementError, match=r"least within reach is 1,664 bytes for activations"):
        compiled(residual(), rules=rules, budget="activations=60%", **JOINT, **QUICK)


def test_ties_and_the_widths_that_an_op_accepts_stand(tmp_path):
    (target := tmp_path / "npu.toml").write_text(
        'extends = "pot"\n[sets.dense]\ninput_bits = [8]\n[sets.arithmetic]\ngrid = "same_inputs"\n'
    )
    options = {**JOINT, "target": target, "effort": "fast"}
    result = compiled(residual(), budget="activations=50%,bops=30%", **options)
    found = qc.inspect(result.model, target=target)
    assert found.layers[-1].input_bits == 8 > found.layers[1].input_bits
    assert not qc.check(result.model, target)


def test_tables_and_shared_weights_are_searched_too():
    text = """g (int64[N,4] i) => (float[N,4,32] y) {
        e = Gather(table, i) a = MatMul(e, w) b = Sin(a) y = MatMul(b, w) }"""
    proto, data = model(text, table=(128, 32), w=(32, 32)), np.random.default_rng(0).integers(0, 128, (64, 4))
    for sensitivity in ("hessian", "measured"):
        result = qc.quantize(proto, data, budget="weights=5bits", sensitivity=sensitivity, effort="fast")
        assert result.report.widths == {"table": 4, "w": 8}


def test_a_budget_that_cannot_be_met_says_what_can():
    with pytest.raises(qc.RequirementError, match=r"weights=500B cannot.*768 bytes for weights, where 500 bytes"):
        compiled(branches(), budget=qc.Budget(weights="500B"))
    with pytest.raises(qc.RequirementError, match="least within reach is 8 bits"):
        compiled(branches(), target="qnnpack", budget="weights=4bits")
    with pytest.raises(qc.RequirementError, match="whole byte"):
        compiled(residual(), activation_bits=(4, 8), budget="activations=60%")


def test_the_written_file_is_checked_against_the_budget():
    with pytest.raises(qc.RequirementError, match=r"misses the budget weights=4\.7bits: it takes 8 bits"):
        compiled(branches(), widths={"w0": 8, "w1": 8, "w2": 8}, **THREE)


@pytest.mark.parametrize("name", ["widths.toml", "widths.json"])
def test_saved_widths_replay_to_the_same_file_with_no_search(name, tmp_path, monkeypatch):
    rules = qc.Rule(select=qc.Select(regex="^he") | qc.Select(op="Add"), activation_search="minmax")
    first = compiled(residual(), budget="total=60%", rules=rules, **JOINT, effort="fast")
    first.save_config(tmp_path / name)
    monkeypatch.delattr(search_space, "costs")
    for config in (tmp_path / name, first.config):
        assert compiled(residual(), config=config).model == first.model


@pytest.mark.parametrize(
    ("widths", "message"), [({"w9": 4}, "names 'w9'.*Did you mean"), ({"w0": 3}, "offers 2, 4, 8, float")]
)
def test_widths_that_do_not_fit_the_model_are_refused(widths, message):
    with pytest.raises(qc.ConfigError, match=message):
        compiled(branches(), widths=widths)


def test_a_floor_and_candidates_give_the_smallest_model_that_meets_it():
    found = {db: compiled(branches(), weight_bits=(2, 4, 8), min_sqnr=db, **QUICK) for db in (3, 15, 30)}
    assert [weight_bits(each) for each in found.values()] == [[2, 2, 2], [2, 4, 2], [2, 8, 4]]
    assert all(each.report.held_out and each.report.sqnr_db >= db for db, each in found.items())


def test_a_floor_never_breaks_a_budget():
    with pytest.raises(qc.RequirementError, match="floor"):
        compiled(branches(), min_sqnr=30, weight_bits=(2, 4, 8), budget="weights=3bits", **QUICK)


def test_the_cache_spares_the_work_and_changes_nothing(tmp_path, monkeypatch):
    options = {"weight_bits": (2, 4, 8), "sensitivity": "measured"}
    plain = compiled(residual(), budget="weights=5bits", **options)
    compiled(residual(), budget="weights=3bits", cache=tmp_path, **options)
    with monkeypatch.context() as patch:
        patch.setattr("qcompiler.job.job.observe", lambda *arguments: pytest.fail("calibrated again"))
        patch.delattr(search_space, "measured_costs")
        assert compiled(residual(), budget="weights=5bits", cache=tmp_path, **options).model == plain.model
    for entry in tmp_path.iterdir():
        entry.write_bytes(entry.read_bytes()[:100])
    assert compiled(residual(), budget="weights=5bits", cache=tmp_path, **options).model == plain.model


def test_the_cache_tells_models_and_data_apart(tmp_path):
    proto, other = branches(), branches((1.0, 0.1, 0.01))
    options = {**THREE, **QUICK}
    compiled(proto, cache=tmp_path, **options)
    assert weight_bits(compiled(other, cache=tmp_path, **options)) == [8, 4, 2]
    louder = 5 * samples(proto)["x"]
    cached, plain = (constants(qc.quantize(proto, louder, cache=c, **options).model) for c in (tmp_path, None))
    assert all(np.array_equal(cached[name], values) for name, values in plain.items())


def test_effort_max_keeps_the_searched_widths():
    result = compiled(branches(), effort="max", refinement={"max_steps": 4}, **THREE)
    assert weight_bits(result) == list(result.report.widths.values()) == [2, 8, 4]
    assert "refine" in result.report.seconds


def test_prepare_qat_takes_budgets():
    proto = branches()
    module = qc.prepare_qat(proto, samples(proto), **THREE, **QUICK)
    assert [layer.weight_bits for layer in qc.inspect(qc.to_onnx(module)).layers] == [2, 8, 4]
