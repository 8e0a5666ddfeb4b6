"""Which quantizers a search may set, to which widths, and what each of those costs in quality."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from qcompiler.errors import ModelError
from qcompiler.fitting.choices import slots_of
from qcompiler.ir.layers import weight_indices
from qcompiler.ir.model import Array
from qcompiler.ir.plan import Choice, Slot
from qcompiler.ir.program import Program
from qcompiler.ir.quantizer import Format
from qcompiler.job.context import Context
from qcompiler.resources.memory import key_of
from qcompiler.search.choices import FLOAT
from qcompiler.search.estimated_costs import estimated_costs
from qcompiler.search.measured_costs import measured_costs
from qcompiler.search.trials import Trials
from qcompiler.targets.matching import choose, method_of

Options = dict[str, tuple[Format, ...]]  # by quantizer, from the narrowest

_GRADIENT_SAMPLES, _MEASURED_SAMPLES = 32, 16
_STAYS, _FADING = 0.4, 0.6  # of an error that many layers follow; and of the rest, with each layer


def open_slots(program: Program, context: Context) -> dict[str, Slot]:
    """The quantizers whose width neither a rule, the target nor the model dictates, each with its first slot."""
    ruled: set[str] = set()
    for kernel in context.matcher.kernels(program)[0] if program.plan.selected else ():
        for choice in (program.plan.choices.get(node.name, Choice()) for node in kernel.nodes):
            for weights, bits in ((True, choice.weight_bits), (False, choice.activation_bits)):
                ruled.update(map(key_of, slots_of(program, kernel, weights)) if isinstance(bits, int) else ())
    ties = program.plan.ties("weight", "activation")
    return {
        key: tied[0] for key, tied in ties.items() if key not in ruled and not any(s.fixed or s.dynamic for s in tied)
    }


def options(program: Program, context: Context) -> Options:
    config, found = context.config, {}
    widths = {"weight": config.candidates("weight"), "activation": config.candidates("activation")}
    outer = {tensor.name for tensor in program.graph.inputs}
    outer.update(tensor.name for node in program.graph.nodes for tensor in node.outputs)
    ties = program.plan.ties("activation")
    for key, slot in open_slots(program, context).items():
        # No budget counts the memory within a subgraph.
        if widths[slot.role] and all(each.tensor in outer for each in ties.get(key, ())):
            formats = {at_width(slot, bits) for bits in widths[slot.role]}
            found[key] = tuple(sorted(formats, key=lambda format: format.bits))
    return found


def at_width(slot: Slot, bits: int) -> Format:
    """The format that `place` will give the slot. A method that it would not have by default was asked for."""
    asked = slot.format != choose(slot.candidates, slot.format.bits)
    return choose(slot.candidates, bits, method_of(slot.format) if asked else None)


def costs(program: Program, context: Context, offered: Mapping[str, Sequence[Format]], trials: Trials) -> Array:
    """Of every option, in order. They are worked out once, for any number of budgets."""
    name = f"costs on unseen samples by {context.config.sensitivity!r}, with torch: {_has_torch()}"
    known: dict[str, float] = context.cache.setdefault(name, trials.recall(name) or {})
    wanted = {key: [each for each in formats if each is not FLOAT] for key, formats in offered.items()}
    if new := {key: own for key, own in wanted.items() if any(repr((key, each)) not in known for each in own)}:
        for key, values in _worked_out(program, context, new, trials).items():
            known.update(zip((repr((key, each)) for each in new[key]), values, strict=True))
        trials.keep(name, known)
    found = np.array([known.get(repr((key, each)), 0.0) for key, formats in offered.items() for each in formats])
    only_weights = all(program.plan.slots[key].role == "weight" for key in offered)
    if only_weights and trials.refits and context.config.sensitivity.method == "hessian":
        found *= np.repeat(_left_by_refits(program, offered), list(map(len, offered.values())))
    return np.asarray(np.nan_to_num(found, nan=1e6, posinf=1e6).clip(0))


def _left_by_refits(program: Program, weights: Iterable[str]) -> list[float]:
    """The share of each weight's error that the refits of later layers do not take back."""
    after: dict[str, int] = {}  # by node, the most layers on a way from it to an output
    for node in reversed(program.graph.nodes):
        readers = (reader for output in node.outputs for reader in output.outputs)
        after[node.name] = max((after.get(each.name, 0) + bool(weight_indices(each)) for each in readers), default=0)
    tensors = program.tensors()
    depths = (min((after.get(node.name, 0) for node in tensors[name].outputs), default=0) for name in weights)
    return [_STAYS + (1 - _STAYS) * _FADING**depth for depth in depths]


def _has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def _worked_out(
    program: Program, context: Context, offered: Mapping[str, Sequence[Format]], trials: Trials
) -> dict[str, list[float]]:
    settings = context.config.sensitivity
    if settings.method == "hessian":
        if not _has_torch():
            context.log.note("Sensitivity was measured layer by layer. With torch installed, that is quicker.")
        else:
            try:
                return estimated_costs(program, context, offered, settings.samples or _GRADIENT_SAMPLES)
            except ModelError as error:
                context.log.note(f"Sensitivity was measured layer by layer, as there are no gradients: {error}")
    return measured_costs(program, context, offered, settings.samples or _MEASURED_SAMPLES, trials)
