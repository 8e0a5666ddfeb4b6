"""The steps of pruning one program. Scores do not depend on the budget, so one `Pruner` serves any number."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np

from qcompiler.config import Select
from qcompiler.errors import ConfigError, RequirementError
from qcompiler.fitting.selection import Selector
from qcompiler.ir.layers import Layer, layers
from qcompiler.ir.model import Array
from qcompiler.ir.program import Program, kind
from qcompiler.job.job import Job
from qcompiler.log import listing
from qcompiler.pruning import allocation, costs, scores
from qcompiler.pruning.options import Keep, Key, Options
from qcompiler.pruning.repair import repair
from qcompiler.pruning.structure import without
from qcompiler.pruning.tracing import trace
from qcompiler.report.pruning import PrunedLayer
from qcompiler.runtime.sizes import sizes

_UNITS = {"weights": "bytes", "macs": "MACs"}
_NO_NEED = "the model is within the budget as it is"
_WORTH_IT = "the budget was met at less loss in other layers"


class Pruner:
    def __init__(self, program: Program, job: Job, options: Options) -> None:
        """`program` is canonical, and is never changed."""
        self.program, self.job, self.options = program, job, options
        with job.stage("trace"):
            shapes = sizes(program, job.example)
            self.structure = trace(program, shapes, self._protected())
            self.whole = costs.counted(program, shapes)
            self.costs = costs.foreseen(program, self.structure, shapes)
            self.offered = self._offered(options.channel_group)

    def _protected(self) -> set[str]:
        selector = Selector(self.program, self.job)
        selects = (self._meant(selector, each) if isinstance(each, str) else each for each in self.options.protect)
        return {node.name for select in selects for node in selector.nodes(select, "protect")}

    def _meant(self, selector: Selector, text: str) -> Select:
        """A node's name, or else a scope, or else a pattern of names."""
        if not text:
            raise ConfigError("protect is empty. Give a node's name, a scope, or a pattern such as 'layer1*'.")
        nodes = [*self.program.nodes(), *selector.written.values()]
        readings = [Select(name=(text,)), Select(scope=(text,)), Select(glob=(text,))]
        fallback = readings[2 * any(sign in text for sign in "*?[")]
        return next((each for each in readings if any(selector.matches(each, node) for node in nodes)), fallback)

    def _offered(self, asked: int | None) -> list[Array]:
        """For each group, the counts that leave every layer that makes it with whole groups of channels."""
        structure = self.structure
        steps = [1] * len(structure.groups)
        for layer in (layer for layer in layers(self.program) if layer.name in structure.made):
            owners = structure.group_of[structure.made[layer.name]]
            for group in structure.groups_in(structure.made[layer.name]):
                channels = int(np.sum(owners == group))
                multiple = asked or self._target_group(layer) or allocation.kernel_group(channels)
                each = channels // len(structure.groups[group])
                steps[group] = math.lcm(steps[group], multiple // math.gcd(multiple, each))
        return [allocation.options(len(units), step) for units, step in zip(structure.groups, steps, strict=True)]

    def _target_group(self, layer: Layer) -> int | None:
        """That of the widest weights, if the target has one."""
        treatment = self.job.matcher.treatment(layer.node)
        formats = self.job.target.offered(() if treatment is None else treatment.weights)
        group = max(formats, key=lambda format: format.bits).channel_group if formats else 1
        return group if group > 1 else None

    @cached_property
    def rankings(self) -> list[scores.Ranking]:
        method = self.options.score
        if method == "hessian":
            from qcompiler.pruning.saliency import by_hessian

            return by_hessian(self.program, self.structure, self.job, self.options.repair, self.whole["macs"])
        with self.job.stage("rank"):
            if callable(method):
                return scores.by_function(self.program, self.structure, method)
            return scores.by_magnitude(self.program, self.structure)

    def choose(self, keep: Keep) -> Array:
        """For each unit, whether it stays. A budget that cannot be met is refused before any scoring."""
        limits, kept = keep.limits(self.whole), np.ones(len(self.structure.group_of), bool)
        if all(self.whole[key] <= limit for key, limit in limits.items()):
            return kept
        self._check(keep, limits)
        rankings = self.rankings
        with self.job.stage("choose"):
            losses = [ranking.losses(counts) for ranking, counts in zip(rankings, self.offered, strict=True)]
            counts = allocation.allocate(self.offered, losses, [(self.costs[key], n) for key, n in limits.items()])
        for ranking, count in zip(rankings, counts, strict=True):
            kept[ranking.order[:-count]] = False
        return kept

    def _check(self, keep: Keep, limits: Mapping[Key, int]) -> None:
        fewest = np.array([counts[0] for counts in self.offered], np.int64)
        for key, limit in limits.items():
            if (least := self.costs[key].of(fewest)) > limit:
                least = min(least, self.whole[key])
                share = math.ceil(1000 * least / max(self.whole[key], 1)) / 10
                raise RequirementError(
                    f"{key}={keep.asked[key]} cannot be met: it allows {limit:,} {_UNITS[key]}, and the least that "
                    f"pruning can reach is {least:,} ({share:g}%).{''.join(self._obstacles(fewest))}"
                )

    def allows(self, keep: Keep, channel_group: int) -> bool:
        """Whether the budget can be met in multiples of that."""
        fewest = np.array([counts[0] for counts in self._offered(channel_group)], np.int64)
        return all(self.costs[key].of(fewest) <= limit for key, limit in keep.limits(self.whole).items())

    def _obstacles(self, fewest: Array) -> Iterator[str]:
        whole: dict[str, list[str]] = {}
        for name, reason in self.structure.reasons.items():
            whole.setdefault(reason, []).append(name)
        for reason, names in sorted(whole.items(), key=lambda item: -len(item[1]))[:3]:
            yield f"\nLeft whole: {listing(names)}: {reason}."
        yield (
            "\nKeep more, or use --channel-group 1." if np.any(fewest > 1) else "\nKeep more, and quantize the result."
        )

    def pruned(self, kept: Array) -> Program:
        with self.job.stage("remove"):
            program = without(self.program, self.structure, kept)
        if self.options.repair and not kept.all():
            with self.job.stage("repair"):
                repair(self.program, program, self.structure, kept, self.job)
        return program

    def layers(self, kept: Array) -> Iterator[PrunedLayer]:
        structure, by_unit = self.structure, np.full(len(kept), np.nan)
        for ranking in () if kept.all() else self.rankings:
            by_unit[ranking.order] = ranking.scores
        for layer in layers(self.program):
            units = structure.made.get(layer.name, np.zeros(layer.channels, np.int64))
            groups = [group for group in structure.groups_in(units) if len(self.offered[group]) > 1]
            if not groups:
                reason = structure.reasons.get(
                    layer.name, "it has too few channels to spare a group: see --channel-group"
                )
            else:
                reason = _NO_NEED if kept.all() else _WORTH_IT
            yield PrunedLayer(
                name=layer.name,
                op=kind(layer.node),
                mask=tuple(kept[units].tolist()),
                scores=tuple(score if math.isfinite(score) else None for score in by_unit[units].tolist()),
                group=next(iter(groups), None),
                reason=reason if kept[units].all() else None,
            )
