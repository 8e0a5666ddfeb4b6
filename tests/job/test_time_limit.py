"""The clock here moves only when a test moves it."""

import time

import pytest

import qcompiler as qc
from qcompiler.measure.original import Original
from tests.graphs import samples
from tests.networks import branches, compiled, residual
from tests.passes.test_repair import chain, log_sum_exp


@pytest.fixture
def late_from(monkeypatch):
    """Options with which the time runs out at a step of a stage."""
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])

    def options(late_stage, step=0):
        def progress(stage, done, total):
            now[0] = 90.0 if stage == late_stage and done >= step else now[0]

        now[0] = 0.0
        return {"time_limit": 100, "progress": progress}

    return options


def cut_short(result):
    return next((note for note in result.report.notes if "cut short" in note), "")


@pytest.mark.parametrize("options", [{}, {"weight_bits": 4}])
def test_an_ample_limit_changes_nothing(late_from, options):
    result = compiled(residual(), **options, **late_from("never"))
    assert result.model == compiled(residual(), **options).model
    assert not cut_short(result)


def test_repair_stops_between_two_measurements(late_from):
    assert compiled(log_sum_exp()).report.repairs
    result = compiled(log_sum_exp(), **late_from("repair: measuring quantizers", 1))
    assert "'repair'" in cut_short(result)
    assert not result.report.repairs and result.report.verdict.level != "good"


def test_a_floor_that_is_not_reached_in_time_says_so(late_from):
    with pytest.raises(qc.RequirementError, match=r"within the time limit.*raise --time-limit"):
        compiled(log_sum_exp(), min_sqnr=25, **late_from("repair"))


def test_the_later_the_time_runs_out_the_better_the_result(late_from):
    stops = [("round_weights", 0), ("refit_layers", 0), ("never", 0)]
    results = [compiled(chain(8), 512, weight_bits=4, **late_from(*stop)) for stop in stops]
    nearest, fed_back, refitted = (each.report.sqnr_db for each in results)
    assert nearest < fed_back < refitted
    assert "'round_weights', 'refit_layers'" in cut_short(results[0])


def test_a_search_that_is_cut_short_keeps_its_budget(late_from):
    options = {"weight_bits": "2,4,8", "budget": "weights=4bits", "sensitivity": "measured"}
    result = compiled(branches(), **options, **late_from("search_bits"))
    (budget,) = result.report.budgets
    assert "'search_bits'" in cut_short(result) and budget.used <= budget.limit


def test_a_slow_model_is_observed_on_fewer_samples(late_from, monkeypatch):
    monkeypatch.setattr(Original, "is_small", False)
    monkeypatch.setattr(Original, "seconds_per_sample", lambda *_: 0.5)
    totals, before = {}, residual()
    options = {"progress": lambda stage, done, total: totals.update({stage: max(total, totals.get(stage, 0))})}
    result = qc.quantize(before, samples(before, 256), weight_bits=4, time_limit=100, **options)
    assert totals["calibrate"] == 28 and "'calibrate'" in cut_short(result)
