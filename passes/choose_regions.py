"""The budget latency=float: regions where integers lose run in float, on weights that are still stored as integers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from qcompiler.errors import ConfigError, suggestion
from qcompiler.fitting.fitter import Fitter
from qcompiler.ir import serialize
from qcompiler.ir.channels import remove_transform
from qcompiler.ir.layers import weight_indices
from qcompiler.ir.plan import Choice
from qcompiler.ir.program import Node, Program, within
from qcompiler.job.context import Context, Pass
from qcompiler.job.counting import ledger_of
from qcompiler.qdq.emit import emit
from qcompiler.resources.limits import Limit
from qcompiler.runtime.speed import integer_layers
from qcompiler.search.latency_budget import FloatRace

_IN_FLOAT = Choice(activation_bits="float", why="its region is faster in float")


@dataclass(frozen=True)
class ChooseRegions(Pass):
    """Run ever wider regions in float, until the whole is measured to be no slower than the float model."""

    runs_as = "once"
    needed_as = "speed"
    optional = True

    def run(self, program: Program, context: Context) -> None:
        if not context.config.races_float:
            return
        race, variants = FloatRace(context), _Variants(program, Fitter(context, self))
        for floats in variants.in_turn(race):
            chosen = variants.of(floats)
            if race.wins(limit := race.timed(emit(chosen, context.target))):
                break
        vars(program).update(vars(chosen))
        _record(program, context, floats, limit)


class _Variants:
    """One fitted program, with more or fewer of its nodes in float."""

    def __init__(self, program: Program, fitter: Fitter) -> None:
        self.program, self.fitter, self.context = program, fitter, fitter.context
        held = {node.name for node in program.nodes() if not self._is_free(node)}
        held.update(*(group for group in program.plan.groups if not held.isdisjoint(group)))
        self.free = frozenset(node.name for node in program.nodes()) - held
        self.integer = integer_layers(emit(program, self.context.target))
        self._ends: dict[frozenset[str], Program] = {}

    def _is_free(self, node: Node) -> bool:
        """Activations that a rule has set stand, as do those that the model came with."""
        plan = self.program.plan
        asked = plan.choices.get(node.name, Choice()) if node.name in plan.selected else Choice()
        adopted = (plan.adopted.get(tensor.name) for tensor in node.inputs)
        if any(slot is not None and slot.role == "activation" for slot in adopted):
            return False
        is_ruled = isinstance(asked.activation_bits, int) or asked.activation_range is not None
        return self.context.target.runtime.float_fallback and not is_ruled

    def in_turn(self, race: FloatRace) -> Iterator[frozenset[str]]:
        """The sets of nodes to try in float: none, the regions where integers lose, and at last all."""
        if (saved := self.context.config.float_nodes) is not None:
            yield self._replayed(saved)
            return
        yield frozenset()
        ledger, nodes = ledger_of(self.program, self.context), {node.name: node for node in self.program.graph.nodes}
        if steps := [step.nodes for step in ledger.flow.steps]:
            on_integers, in_float = (emit(self.of(each), self.context.target) for each in (frozenset(), self.free))
            for region in race.regions(on_integers, in_float, steps, ledger.cuts()):
                yield self.free & {inner.name for name in region for inner in within(nodes[name])}
        yield self.free

    def _replayed(self, names: tuple[str, ...]) -> frozenset[str]:
        for name in (name for name in names if name not in self.free):
            raise ConfigError(
                f"'float_nodes' names '{name}', which is no node that may run in float.{suggestion(name, self.free)} "
                "Saved nodes serve only the model, target and options that they were chosen for."
            )
        return frozenset(names)

    def of(self, floats: frozenset[str]) -> Program:
        """Each layer that is on no integer kernel has its weights folded, wherever it lies."""
        if floats in self._ends:
            return self._ends[floats]
        variant, integer = serialize.copy(self.program), self.integer - floats
        plan = variant.plan
        for name in floats:
            if (own := plan.choices.get(name, Choice())).activation_bits != "float":
                plan.choices[name] = own.then(_IN_FLOAT)
        for mul in variant.nodes("Mul"):  # one that evened out channels for integers only costs time in float
            for layer in remove_transform(variant, mul, floats):
                if (slot := plan.slots.get(layer.weight.name)) is not None:
                    slot.quantizer = slot.integers = None
        variant.tidy()
        plan.folded = {node.name for node in variant.nodes() if weight_indices(node)} - integer
        if floats or plan.folded:
            plan.finished = False
            self.fitter.catch_up(variant, on_record=False)
        if floats in (frozenset(), self.free):
            self._ends[floats] = variant
        return variant


def _record(program: Program, context: Context, floats: frozenset[str], limit: Limit) -> None:
    log, used = context.log, limit.used or 0
    log.float_nodes = tuple(node.name for node in program.nodes() if node.name in floats)
    log.suspects = [each for each in log.suspects if each.tensor in program.plan.slots]
    if floats:
        log.changed(program.graph.name, f"{len(floats)} nodes run in float, where integers lose")
    if used <= limit.limit:
        log.limits.append(limit)
        return
    advice = "Remove float_nodes from the config, to choose them again."
    if context.config.float_nodes is None:
        advice = "All that may run in float does. If the machine was busy, compile again."
    log.warn(
        f"The budget latency=float is not confirmed: the result took {limit.text(used)}, where "
        f"{limit.text(limit.limit)} are allowed. {advice}"
    )
