"""The clock is replaced by one that counts layers, so that nothing here depends on the machine's load."""

import pytest

import qcompiler as qc
from qcompiler.ir.model import Model
from qcompiler.runtime.profiling import node_times_ms
from qcompiler.search import latency_budget
from tests.graphs import samples
from tests.networks import QUICK, branches, compiled, residual


def layer_times(model):
    """1 ms on integers, and 3 in float."""
    stored = {tensor.name for tensor in model.proto.graph.initializer}
    layers = (node for node in model.proto.graph.node if node.name.startswith("layer") and "/" not in node.name)
    return {f"w{node.name[-1]}": 3.0 if node.input[1] in stored else 1.0 for node in layers}


@pytest.fixture
def clock(monkeypatch):
    """The whole model takes its layers' time, and `overhead` more for each one in float."""
    settings = {"overhead": 0.0}

    def whole(model):
        times = list(layer_times(model).values())
        return sum(times) + settings["overhead"] * times.count(3.0)

    monkeypatch.setattr(latency_budget, "Session", lambda model: model)
    monkeypatch.setattr(latency_budget, "latencies_ms", lambda models, feeds: list(map(whole, models)))
    monkeypatch.setattr(latency_budget, "node_times_ms", lambda model, feeds, owners: layer_times(model))
    return settings


@pytest.mark.parametrize(
    ("budget", "widths", "used"), [("100%", [8, 8, 8], 3), ("5.5ms", [8, 32, 8], 5), ("250%", [8, 32, 32], 7)]
)
def test_spare_time_leaves_the_most_sensitive_layers_in_float(clock, budget, widths, used):
    result = compiled(branches(), budget={"latency": budget}, **QUICK)
    assert [layer.weight_bits for layer in qc.inspect(result.model).layers] == widths
    assert result.report.budgets[0].used == used


def test_the_whole_model_has_the_last_word(clock):
    clock["overhead"] = 1.0
    result = compiled(branches(), budget="latency=7.5ms", **QUICK)
    assert list(result.report.widths.values()) == [8, "float", 8]
    assert compiled(branches(), config=result.config).model == result.model


def test_it_joins_a_budget_on_weights(clock):
    result = compiled(branches(), budget="latency=20ms,weights=15bits", **QUICK)
    assert list(result.report.widths.values()) == [4, "float", 8]


def test_a_time_that_cannot_be_met_says_what_can(clock):
    with pytest.raises(qc.RequirementError, match="least measured is 3 ms, where 2 ms are allowed"):
        compiled(branches(), budget="latency=2ms", **QUICK)


def test_another_runtime_cannot_be_timed():
    with pytest.raises(qc.ConfigError, match="Use a budget on bops"):
        compiled(branches(), target="pot", budget="latency=2ms")


def test_the_runtimes_kernels_are_traced_back_to_their_layers():
    proto, owners = residual(), {"stem": "first", "r": "first", "wide": "second", "s": "second"}
    for each in (qc.convert(proto), compiled(proto, effort="fast").model):
        times = node_times_ms(Model.from_proto(each), samples(proto, 64), owners)
        assert list(times) == ["first", "second"]
        assert min(times.values()) > 0
