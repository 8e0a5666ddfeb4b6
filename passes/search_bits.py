"""Choosing each tensor's width: the best model within the budgets, or the smallest that meets a quality floor."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qcompiler.errors import ConfigError, RequirementError, suggestion
from qcompiler.fitting.fitter import Fitter
from qcompiler.ir.model import Array
from qcompiler.ir.plan import Bits
from qcompiler.ir.program import Program
from qcompiler.job.context import Context, Pass
from qcompiler.job.counting import ledger_of, reordered
from qcompiler.passes.correct_biases import CorrectBiases
from qcompiler.passes.fit_ranges import FitRanges
from qcompiler.passes.quantize_biases import QuantizeBiases
from qcompiler.passes.round_weights import RoundWeights
from qcompiler.resources.ledger import Ledger
from qcompiler.resources.limits import Limit, limits
from qcompiler.search import search_space
from qcompiler.search.choices import Choices, Pick
from qcompiler.search.latency_budget import LatencySearch, refuse_other_runtimes
from qcompiler.search.refinement import Refiner
from qcompiler.search.solver import solve
from qcompiler.search.trials import TrialQuality, Trials

_SMALL_MACS, _SMALL_STEPS = 1e8, 200  # a trial of such a model takes a fraction of a second
# Trials fall short of their estimates mostly because errors build on one another, and a refit undoes part of that.
_CLOSED_BY_REFIT = 0.3
_HOPE = 0.6  # the coarser a grid, the more of its error later layers can foresee and take back
_QUICK = (FitRanges(), RoundWeights(), CorrectBiases(), QuantizeBiases())


@dataclass(frozen=True)
class SearchBits(Pass):
    """With a budget, or candidates and a floor: solve for the widths, and correct the choice by measuring it."""

    runs_as = "once"
    needed_as = "search"

    trials: int = 4  # measured after the first solution and the uniform widths; three times as many for a small model
    bisections: int = 5

    def run(self, program: Program, context: Context) -> None:
        config = context.config
        if config.races_float:
            refuse_other_runtimes(context)  # before the fitting, which takes long
        if not config.searches:
            return
        ledger = ledger_of(program, context)
        ledger = reordered(program, context, ledger, ledger.uniform(8))
        context.log.limits = [] if config.budget is None else limits(config.budget, ledger)
        if context.remainder is not None and config.budget is not None:
            context.log.warn("The budget counts only the part of the model that ONNX Runtime can run.")
        fitter = Fitter(context, self)
        fitter.later = fitter.later or list(_QUICK)  # `run_passes` may stop here
        trials = Trials(program, fitter)
        timed = config.budget is not None and "latency" in config.budget.on_widths
        latency = LatencySearch(program, context, ledger, trials) if timed else None
        if config.widths is not None:
            widths = _replayed(program, context, config.widths)
        else:
            widths = self._searched(program, context, ledger, trials, latency)
        if latency is not None:
            context.log.limits.append(latency.confirmed(widths))
        trials.apply(program, widths)
        context.log.widths = widths

    def _searched(
        self, program: Program, context: Context, ledger: Ledger, trials: Trials, latency: LatencySearch | None
    ) -> dict[str, Bits]:
        config, budgets = context.config, context.log.limits
        options = search_space.options(program, context)
        choices = Choices(ledger, options if latency is None else latency.with_float(options))
        _refuse_impossible(choices, budgets, context)
        if latency is not None:
            return latency.best(choices, budgets)
        if not options or (budgets and choices.fits(choices.widest, budgets)):
            return choices.widths(choices.widest)
        costs, judge = search_space.costs(program, context, options, trials), TrialQuality(choices, context, trials)
        refiner = Refiner(choices, costs, judge.error, config.seed, context.is_out_of_time)
        if not budgets:
            size = Limit("total", "", "bytes", 0) if not choices.is_weight.all() else Limit("weights", "", "bytes", 0)
            return choices.widths(refiner.smallest(size, judge.holds, self.bisections))
        first = solve(choices, costs, budgets)
        if first is None:
            raise RequirementError(f"the budgets cannot be met together. {_reach(choices, budgets)}")
        small = ledger.count().macs < _SMALL_MACS and len(ledger.flow.steps) < _SMALL_STEPS
        count = 0 if config.effort == "fast" else self.trials * (3 if small else 1)
        if not trials.refits:
            return choices.widths(refiner.best_within(budgets, first, count))
        if small or not choices.is_weight.all():
            best = refiner.best_within(budgets, first, count, _CLOSED_BY_REFIT)
            finalists = [best, *sorted(choices.uniforms(budgets), key=refiner.error)[:1], *[first] * small]
        else:  # the costs of weights foresee the refit, and a quick trial does not
            finalists = [first, *sorted(choices.uniforms(budgets), key=lambda pick: costs[list(pick)].sum())[:1]]
            if finalists[1:] == [first]:
                finalists[0] = _challenger(choices, costs, budgets, first)
        if len(set(finalists)) == 1 or finalists[0] == choices.widest or context.is_out_of_time():
            return choices.widths(finalists[0])
        return choices.widths(min(dict.fromkeys(finalists), key=judge.final_error))


def _challenger(choices: Choices, costs: Array, budgets: list[Limit], uniform: Pick) -> Pick:
    """The best if all that is narrower than `uniform` costs less than it seems to. It may be `uniform` still."""
    narrower = choices.bits < choices.bits[list(uniform)][choices.owners]
    return solve(choices, np.where(narrower, costs * _HOPE, costs), budgets) or uniform


def _refuse_impossible(choices: Choices, budgets: list[Limit], context: Context) -> None:
    if missed := [limit for limit in budgets if not choices.fits(choices.least(limit), [limit])]:
        asked = " and ".join(f"{limit.key}={limit.asked}" for limit in missed)
        in_bytes = choices.ledger.in_file and any(limit.key in ("activations", "total") for limit in missed)
        advice = "Raise it, or allow narrower widths where options or rules set them."
        if in_bytes:
            advice += " ONNX Runtime holds an activation in a whole byte, however few bits it has."
        raise RequirementError(
            f"the budget {asked} cannot be met on target '{context.target.name}'. {_reach(choices, missed)} {advice}"
        )


def _reach(choices: Choices, budgets: list[Limit]) -> str:
    least = ((each, choices.figure(each, choices.least(each))) for each in budgets)
    parts = (f"{each.text(figure)} for {each.key}, where {each.text(each.limit)} are allowed" for each, figure in least)
    return f"The least within reach is {'; '.join(parts)}."


def _replayed(program: Program, context: Context, widths: dict[str, Bits]) -> dict[str, Bits]:
    slots, free = program.plan.slots, search_space.open_slots(program, context)
    for name, bits in widths.items():
        if (slot := slots.get(name)) is None or slot.role not in ("weight", "activation"):
            raise ConfigError(
                f"'widths' names '{name}', which is no quantized weight or activation.{suggestion(name, slots)} "
                "Saved widths serve only the model, target and options that they were searched for."
            )
        if bits != slot.format.bits and (slot.tie or name) not in free:
            raise ConfigError(f"'widths' sets '{name}', whose width a rule, the target or the model dictates.")
        allowed = {each.bits for each in slot.candidates} | ({"float"} if slot.role == "weight" else set())
        if bits not in allowed:
            offer = ", ".join(sorted(map(str, allowed)))
            raise ConfigError(
                f"'widths' gives '{name}' {bits} bits, but target '{context.target.name}' offers {offer}."
            )
    return dict(widths)
