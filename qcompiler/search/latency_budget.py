"""A budget on latency: layers or regions are chosen by their own times, and the whole is confirmed by the clock."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from qcompiler.budget import amount
from qcompiler.errors import ConfigError, RequirementError
from qcompiler.ir.layers import Layer, slot_seen
from qcompiler.ir.model import Array, Model
from qcompiler.ir.plan import Bits
from qcompiler.ir.program import Program
from qcompiler.job.context import Context
from qcompiler.resources.ledger import Ledger
from qcompiler.resources.limits import Limit
from qcompiler.resources.memory import key_of
from qcompiler.runtime.profiling import node_times_ms
from qcompiler.runtime.session import Session
from qcompiler.runtime.speed import SLOWER, latencies_ms
from qcompiler.search import search_space
from qcompiler.search.choices import FLOAT, Choices
from qcompiler.search.float_regions import widening
from qcompiler.search.solver import solve
from qcompiler.search.trials import Trials, Widths

_ATTEMPTS = 6
_AIM = 0.97  # of the budget, which leaves room for the noise of timing
_TIMINGS = 3  # of a model beside the float one, the middle of which counts


def refuse_other_runtimes(context: Context) -> None:
    if context.target.runtime.engine != "onnxruntime" or context.remainder is not None:
        raise ConfigError(
            "a latency budget is measured on this machine's ONNX Runtime, which is not what will run this model "
            f"on target '{context.target.name}'. Use a budget on bops."
        )


class FloatRace:
    """The budget latency=float."""

    def __init__(self, context: Context) -> None:
        refuse_other_runtimes(context)
        self.feeds, self.yardstick = context.example, context.original.as_users_run_it()

    def timed(self, model: Model) -> Limit:
        """In turns with the float model, and more than once: a machine's load comes and goes."""
        sessions = [Session(model), self.yardstick]
        pairs = sorted((latencies_ms(sessions, self.feeds, 0.5) for _ in range(_TIMINGS)), key=lambda p: p[0] / p[1])
        own, other = pairs[_TIMINGS // 2]
        return Limit("latency", "float", "ms", round(SLOWER * other, 6), round(own, 6))

    @staticmethod
    def wins(limit: Limit) -> bool:
        """By more than luck. A tie holds the budget too, but only where no wider region is left to try."""
        return _share(limit) * SLOWER <= _AIM

    def regions(
        self, on_integers: Model, in_float: Model, steps: Sequence[Sequence[str]], live_bytes: Sequence[int]
    ) -> Iterator[set[str]]:
        """Ever wider sets of nodes to run in float, from the time of each step in both models."""
        owners = {name: step[0] for step in steps for name in step}
        found = (node_times_ms(model, self.feeds, owners, whole=True) for model in (on_integers, in_float))
        integer_ms, float_ms = (np.array([times[step[0]] for step in steps]) for times in found)
        for chosen in widening(integer_ms, float_ms, np.array(live_bytes, float)):
            yield {name for index in np.flatnonzero(chosen).tolist() for name in steps[index]}


class LatencySearch:
    def __init__(self, program: Program, context: Context, ledger: Ledger, trials: Trials) -> None:
        self.program, self.context, self.ledger, self.trials = program, context, ledger, trials
        refuse_other_runtimes(context)
        self.feeds, self.slots = context.example, search_space.open_slots(program, context)
        self.asked = str(context.config.budget and context.config.budget.latency)
        self.amount = amount("latency", self.asked)
        self.measured: dict[frozenset[tuple[str, Bits]], Limit] = {}
        self.eight_bit: dict[str, Bits] = {
            slot.tensor: search_space.at_width(slot, 8).bits for slot in self.slots.values()
        }
        self.yardstick = Session(trials.model(self.eight_bit))

    def timed(self, widths: Widths) -> Limit:
        """A percentage is of the 8-bit model's time, taken in turns with this one's."""
        if (key := frozenset(widths.items())) not in self.measured:
            if all(widths.get(s.tensor, s.format.bits) == self.eight_bit[s.tensor] for s in self.slots.values()):
                own = whole = latencies_ms([self.yardstick], self.feeds)[0]
            else:
                own, whole = latencies_ms([Session(self.trials.model(widths)), self.yardstick], self.feeds)
            allowed = float(self.amount.value) * (whole / 100 if self.amount.unit == "percent" else 1)
            self.measured[key] = Limit("latency", self.asked, "ms", round(allowed, 6), round(own, 6))
        return self.measured[key]

    def confirmed(self, widths: Widths) -> Limit:
        if _share(limit := self.timed(widths)) > 1:
            raise RequirementError(
                f"the budget latency={self.asked} cannot be met on this machine. The least measured is "
                f"{limit.text(limit.used or 0)}, where {limit.text(limit.limit)} are allowed. Raise it."
            )
        return limit

    def with_float(self, options: search_space.Options) -> search_space.Options:
        """A float layer changes which activations there are, so beside a budget that counts them none is offered."""
        if any(limit.key != "weights" for limit in self.context.log.limits):
            return options
        tensors, offered = self.program.tensors(), dict(options)
        for key, slot in self.slots.items():
            if slot.role == "weight" and all(Layer.of(self.program, node) for node in tensors[key].outputs):
                offered[key] = (*options.get(key, (slot.format,)), FLOAT)
        return offered

    def best(self, choices: Choices, budgets: list[Limit]) -> dict[str, Bits]:
        """The choice with the least cost that was measured to fit; failing that, the quickest."""
        costs, start = self._costs(choices), choices.uniform(8, 8)
        first = self.timed(choices.widths(start))
        times = choices.sums["ms"]
        times[:-1] = 1e6 * self._times_ms(choices)
        times[-1] = 1e6 * (first.used or 0) - times[list(start)].sum()
        shares = {start: _share(first)} if choices.fits(start, budgets) else {}
        aim = _AIM * first.limit
        for _ in range(_ATTEMPTS):
            limit = replace(first, limit=aim)
            pick = solve(choices, costs, [*budgets, limit])
            if pick is None:  # by the sum of its layers; the clock may know better
                pick = solve(choices, times[:-1].astype(float), budgets) if budgets else choices.least(limit)
            if pick is None:
                raise RequirementError("the budgets cannot be met together. Raise one of them.")
            shares[pick] = _share(self.timed(choices.widths(pick)))
            if shares[pick] <= 1:
                break
            aim = min(aim, choices.figure(limit, pick)) * _AIM / shares[pick]
        return choices.widths(min(shares, key=lambda pick: (max(shares[pick], 1), costs[list(pick)].sum())))

    def _times_ms(self, choices: Choices) -> Array:
        """Of the layers that read each weight, in the model that has all of them at that option's width."""
        steps = {name: step.nodes for step in self.ledger.flow.steps for name in step.nodes}
        tensors, times = self.program.tensors(), np.zeros(choices.size)
        weights = [key for key in choices.keys if self.ledger.slots[key].role == "weight"]
        owners = {
            name: key for key in weights for node in tensors[key].outputs for name in steps.get(node.name, [node.name])
        }
        for bits in sorted(set(choices.bits[choices.is_weight].tolist())):
            pick = choices.uniform(bits, 8)
            found = node_times_ms(self.trials.model(choices.widths(pick)), self.feeds, owners)
            for key, option in zip(choices.keys, pick, strict=True):
                times[option] = found.get(key, 0.0)
        return times

    def _costs(self, choices: Choices) -> Array:
        """A layer that is not in float also has its input rounded, and so bears a part of that cost."""
        options = {key: [choices.formats[option] for option in own] for key, own in choices.ranges.items()}
        tensors, inputs = self.program.tensors(), {}
        for key in (key for key, formats in options.items() if FLOAT in formats):
            seen = (slot_seen(self.program, node, node.inputs[0]) for node in tensors[key].outputs)
            inputs[key] = [key_of(slot) for slot in seen if slot is not None and key_of(slot) in self.slots]
        rounded = {name: [self.slots[name].format] for own in inputs.values() for name in own if name not in options}
        costs = search_space.costs(self.program, self.context, options | rounded, self.trials)
        shares = dict(zip(rounded, costs[choices.size :], strict=True))
        for key, own in inputs.items():
            costs[choices.ranges[key][:-1]] += sum(shares.get(name, 0.0) for name in own)
        return costs[: choices.size]


def _share(limit: Limit) -> float:
    return (limit.used or 0) / limit.limit
