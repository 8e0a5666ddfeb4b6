"""What each width costs, measured by quantizing one tensor at a time in the float model. It needs no torch."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from qcompiler.distributed.ranks import Ranks
from qcompiler.extras import require
from qcompiler.fitting.ranges import fit_tied
from qcompiler.ir import serialize
from qcompiler.ir.layers import layers
from qcompiler.ir.model import Model
from qcompiler.ir.program import Program, is_constant, is_float, kind
from qcompiler.ir.quantizer import Format
from qcompiler.job.context import Context
from qcompiler.job.job import Job
from qcompiler.measure.distances import distance, users_distance
from qcompiler.qdq.emit import stored_values
from qcompiler.runtime.reruns import Change, Reruns, Values
from qcompiler.search.estimated_costs import hessians
from qcompiler.search.trials import Trials

_INNER_POINTS = 16


def measured_costs(
    program: Program, context: Context, options: Mapping[str, Sequence[Format]], samples: int, trials: Trials
) -> dict[str, list[float]]:
    changes, judge = _Changes(program, context, options, trials), _Judge(program, context, samples)
    return context.crew.merged(context, _share, operator.or_, serialize.write(program), changes, judge, samples)


def _share(
    context: Job, ranks: Ranks, model: Model, changes: _Changes, judge: _Judge, samples: int
) -> dict[str, list[float]]:
    options = dict(list(changes.options.items())[ranks.rank :: ranks.size])
    reruns = Reruns(model, list(judge.weights), [list(next(changes.of(key))) for key in options])
    totals, runs = {key: np.zeros(len(formats)) for key, formats in options.items()}, 0
    for batches in reruns.float_runs(context.data.sample(samples), min(context.batch_size, 4)):
        runs += len(batches)
        for number, key in enumerate(options):
            context.progress(context.log.stage, number, len(options))
            results = reruns.rerun(number, changes.of(key), batches)
            totals[key] += [sum(judge(*pair) for pair in pairs) for pairs in results]
    return {key: (total / runs).tolist() for key, total in totals.items()}


class _Changes:
    """What each option does to the float model: a weight as it would be rounded, with its biases corrected."""

    def __init__(
        self, program: Program, context: Context, options: Mapping[str, Sequence[Format]], trials: Trials
    ) -> None:
        self.options, self.ties, tensors = (
            options,
            program.plan.ties("weight", "activation", "constant"),
            program.tensors(),
        )
        self.values = {name: tensor.values for name, tensor in tensors.items() if is_constant(tensor)}
        weights = {key: formats for key, formats in options.items() if self.ties[key][0].role == "weight"}
        self.plans = [
            trials.fitted({key: formats[min(index, len(formats) - 1)].bits for key, formats in weights.items()}).plan
            for index in range(max(map(len, weights.values()), default=0))
        ]
        self.grids = {
            (key, format): fit_tied([replace(slot, format=format) for slot in self.ties[key]], tensors, context)
            for key in options.keys() - weights.keys()
            for format in options[key]
        }

    def of(self, key: str) -> Iterator[Change]:
        for index, format in enumerate(self.options[key]):
            if self.ties[key][0].role == "weight":
                plan = self.plans[index]
                own = (each for each in plan.corrections.values() if each.cause == key)
                biases = {each.bias: self.values[each.bias] + each.shift.astype(np.float32) for each in own}
                yield {key: stored_values(plan.slots[key], self.values[key]), **biases}
            else:
                yield {
                    slot.tensor: self.grids[key, format].fake for slot in self.ties[key] if slot.role == "activation"
                }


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
