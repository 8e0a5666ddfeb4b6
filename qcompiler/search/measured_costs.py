"""What each width costs, measured by quantizing one tensor at a time in the float model. It needs no torch."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from qcompiler.distributed.ranks import Ranks
from qcompiler.extras import require
from qcompiler.fitting.ranges import fit_tied
from qcompiler.ir.layers import layers
from qcompiler.ir.plan import Plan
from qcompiler.ir.program import Program, is_float, kind
from qcompiler.ir.quantizer import Format
from qcompiler.job.context import Context
from qcompiler.job.job import Job
from qcompiler.measure.distances import distance, users_distance
from qcompiler.measure.tracer import Tracer
from qcompiler.runtime.slices import Slicer, Values
from qcompiler.search.estimated_costs import hessians
from qcompiler.search.trials import Trials

_INNER_POINTS = 16
_KEPT_BYTES = 384 << 20  # of float tensors at one time


def measured_costs(
    program: Program, context: Context, options: Mapping[str, Sequence[Format]], samples: int, trials: Trials
) -> dict[str, list[float]]:
    plans, judge = _plans(program, context, options, trials), _Judge(program, context, samples)
    return context.crew.merged(context, _share, operator.or_, program, plans, judge, samples)


def _plans(
    program: Program, context: Context, options: Mapping[str, Sequence[Format]], trials: Trials
) -> dict[str, list[Plan]]:
    """What each option does to the float model. A weight is as it would be rounded, with its biases corrected."""
    ties, tensors = program.plan.ties("weight", "activation", "constant"), program.tensors()
    weights = {key: formats for key, formats in options.items() if ties[key][0].role == "weight"}
    fitted = [
        trials.fitted({key: formats[min(index, len(formats) - 1)].bits for key, formats in weights.items()}).plan
        for index in range(max(map(len, weights.values()), default=0))
    ]

    def plan(key: str, index: int) -> Plan:
        if key in weights:
            return fitted[index].only([key])
        slots = [replace(slot, format=options[key][index]) for slot in ties[key]]
        grid = fit_tied(slots, tensors, context)
        return Plan({slot.tensor: replace(slot, quantizer=grid) for slot in slots if slot.role == "activation"})

    return {key: [plan(key, index) for index in range(len(formats))] for key, formats in options.items()}


def _share(
    context: Job, ranks: Ranks, program: Program, plans: dict[str, list[Plan]], judge: _Judge, samples: int
) -> dict[str, list[float]]:
    points = list(judge.weights)
    totals, runs = {key: np.zeros(len(plans[key])) for key in list(plans)[ranks.rank :: ranks.size]}, 0
    for feeds, floats in _float_runs(program, context, points, samples):
        tracer, runs = Tracer(program, feeds, points), runs + len(feeds)
        for number, (_, key) in enumerate(sorted((tracer.places(plans[key]), key) for key in totals)):
            context.progress(context.log.stage, number, len(totals))
            for variants, wanted in zip(tracer.trace(plans[key]), floats, strict=True):
                totals[key] += [judge(wanted, moved) for moved in variants]
    return {key: (total / runs).tolist() for key, total in totals.items()}


def _float_runs(
    program: Program, context: Job, points: list[str], samples: int
) -> Iterator[tuple[list[Values], list[Values]]]:
    """The feeds and the float points, for as many batches at a time as memory allows."""
    run, feeds, floats = Slicer(program).slice(points), list[Values](), list[Values]()
    for batch in context.data.sample(samples).batches(min(context.batch_size, 4)):
        feeds.append(batch.feeds)
        floats.append(run(batch.feeds))
        if len(floats) * sum(getattr(each, "nbytes", 0) for each in floats[0].values()) > _KEPT_BYTES:
            yield feeds, floats
            feeds, floats = [], []
    if feeds:
        yield feeds, floats


class _Judge:
    """The weighted distance from float, over the outputs and some of the layers on the way."""

    def __init__(self, program: Program, context: Context, samples: int) -> None:
        self.settings = settings = context.config.sensitivity
        self.outputs = [tensor.name for tensor in program.graph.outputs]
        nodes = program.graph.nodes
        self.axes = {node.outputs[0].name: node.attrs.get("axis", -1) for node in nodes if kind(node) == "Softmax"}
        marked = {*self.axes, *(layer.output.name for layer in layers(program))} - set(self.outputs)
        inner = [t.name for node in nodes for t in node.outputs if t.name in marked and settings.weighting != "last"]
        inner = inner[::-1][:: -(-len(inner) // _INNER_POINTS) or 1][::-1]
        depths = [*range(1, len(inner) + 1), *[len(inner) + 1] * len(self.outputs)]
        self.weights = dict(zip([*inner, *self.outputs], map(float, depths), strict=True))
        if settings.weighting != "depth":
            self.weights = dict.fromkeys(self.weights, 1.0)
        self.gradients: dict[str, float] = {}
        if settings.weighting == "hessian":
            require("torch", 'weighting = "hessian"')
            tensors = program.tensors()
            found = hessians(program, context, samples).per_tensor(n for n in self.weights if is_float(tensors[n]))
            self.gradients = {name: float(each) for name, each in found.items()}

    def __call__(self, floats: Values, moved: Values) -> float:
        if callable(self.settings.method):
            want = {name: floats[name] for name in self.outputs}
            return users_distance(self.settings.method, want, want | moved)
        weights = dict(self.weights)
        for name in set(moved) & set(self.gradients):  # a distance is relative to the tensor's own power
            weights[name] = self.gradients[name] * float(np.square(np.nan_to_num(floats[name]), dtype=float).mean())
        distances = {n: distance(self.settings.distance, floats[n], got, self.axes.get(n)) for n, got in moved.items()}
        return sum(weights[name] * each for name, each in distances.items()) / sum(self.weights.values())
