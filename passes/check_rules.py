"""Holding the placed plan to the user's rules, so that none is silently without effect."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from qcompiler.errors import ConfigError
from qcompiler.fitting.choices import slots_of
from qcompiler.ir.plan import Choice, Slot
from qcompiler.ir.program import Program
from qcompiler.job.context import Context, Pass
from qcompiler.log import listing
from qcompiler.targets.matching import Kernel, method_of

_OUTCOMES: dict[str, Callable[[Slot], object]] = {
    **dict.fromkeys(("weight_bits", "activation_bits"), lambda slot: slot.format.bits),
    **dict.fromkeys(("weight_method", "activation_method"), lambda slot: method_of(slot.format)),
    **dict.fromkeys(("weight_search", "activation_search"), lambda slot: _unless_given(slot, slot.search)),
    "activation_range": lambda slot: None if slot.fixed or slot.dynamic else slot.bounds,
    "dynamic": lambda slot: slot.dynamic,
}


@dataclass(frozen=True)
class CheckRules(Pass):
    """Refuse a setting that holds for no tensor, and warn of a width or method that holds only for some."""

    runs_as = "once"
    needed_as = "required"

    def run(self, program: Program, context: Context) -> None:
        if not context.config.rules:
            return
        kernels = {node.name: kernel for kernel in context.matcher.kernels(program)[0] for node in kernel.nodes}
        for number, rule in enumerate(context.config.rules):
            selected = [name for name, rules in program.plan.selected.items() if number in rules]
            settings = {key: wanted for key in _OUTCOMES if (wanted := getattr(rule.choice(), key)) is not None}
            if settings and selected and not set(selected) & set(kernels):
                raise ConfigError(f"rules[{number}] has no effect: '{selected[0]}' {_fate(selected[0], context)}.")
            for key, wanted in settings.items():
                names = [name for name in selected if name in kernels and _stands(program, name, key, wanted)]
                if not names:
                    context.log.warn(f"rules[{number}]: later rules override its {key} at every node.")
                elif wanted not in ("float", False):
                    _check(program, context, {name: kernels[name] for name in names}, key, wanted, f"rules[{number}]")


def _unless_given(slot: Slot, outcome: object) -> object:
    return None if slot.fixed or slot.dynamic or slot.bounds else outcome


def _fate(name: str, context: Context) -> str:
    events = [event.text for event in context.log.events if (event.subject, event.kind) == (name, "changed")]
    return f"was {events[-1]}" if events else "is no longer in the graph"


def _stands(program: Program, name: str, key: str, wanted: object) -> bool:
    choice = program.plan.choices.get(name, Choice())
    bits = choice.weight_bits if key.startswith("weight") else choice.activation_bits
    return bool(getattr(choice, key) == wanted and (bits != "float" or wanted == "float"))


def _check(
    program: Program, context: Context, kernels: dict[str, Kernel], key: str, wanted: object, where: str
) -> None:
    weights, outcome = key.startswith("weight"), _OUTCOMES[key]
    slots = {slot.tensor: slot for kernel in kernels.values() for slot in slots_of(program, kernel, weights)}
    missed = [slot for slot in slots.values() if outcome(slot) != wanted]
    if not slots:
        raise ConfigError(
            f"{where}: its {key} has no effect, as target '{context.target.name}' quantizes no "
            f"{'weight' if weights else 'input or output'} of {listing(list(kernels))}. Select another node."
        )
    if len(missed) == len(slots):
        raise ConfigError(f"{where}: its {key} cannot hold at {listing(list(kernels))}: {_why(missed[0], key)}.")
    asked = [getattr(rule.choice(), key) for rule in context.config.rules]
    if key.endswith(("bits", "method")) and (unasked := [slot for slot in missed if outcome(slot) not in asked]):
        names = listing([slot.tensor for slot in unasked])
        context.log.warn(f"{where}: its {key} does not hold for {names}: {_why(unasked[0], key)}.")


def _why(slot: Slot, key: str) -> str:
    if slot.fixed:
        return f"the target or the model dictates the quantizer of '{slot.tensor}'"
    if key.endswith(("bits", "method")):
        methods = {method_of(each): "" for each in slot.candidates}
        widths = {m: sorted({each.bits for each in slot.candidates if method_of(each) == m}) for m in methods}
        offer = "; ".join(f"{method} at {', '.join(map(str, bits))} bits" for method, bits in widths.items())
        return f"'{slot.tensor}' is {slot.format}, and serves other nodes too, which leave it {offer}"
    return f"another node or setting decides how '{slot.tensor}' is quantized"
