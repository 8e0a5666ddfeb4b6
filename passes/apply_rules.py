"""Turning the user's rules into choices for single nodes, and refusing those that cannot hold."""

from __future__ import annotations

from dataclasses import dataclass

from qcompiler.config import Replace, Rule
from qcompiler.errors import ConfigError
from qcompiler.fitting.replacement import replace_node
from qcompiler.fitting.selection import Selector
from qcompiler.ir import serialize
from qcompiler.ir.layers import weight_indices
from qcompiler.ir.plan import Choice
from qcompiler.ir.program import Node, Program
from qcompiler.ir.quantizer import Format
from qcompiler.job.context import Context, Pass
from qcompiler.log import listing
from qcompiler.runtime.validation import complaint
from qcompiler.targets.matching import method_of
from qcompiler.targets.schema import OpSet, Target


@dataclass(frozen=True)
class ApplyRules(Pass):
    """Record each rule's choice on the nodes that it selects, and make its replacements."""

    runs_as = "once"
    needed_as = "rules"

    def run(self, program: Program, context: Context) -> None:
        target = context.target
        for choice in context.config.asked():
            _check_offer(choice, list(context.matcher.treatments.values()), target, "")
        _tell_of_idle_sets(program, context)
        if not context.config.rules:
            return
        selector, plan = Selector(program, context), program.plan
        for number, rule in enumerate(context.config.rules):
            nodes = selector.nodes(rule.select, where := f"rules[{number}]")
            if rule.replace is not None:
                nodes = _replaced(program, context, nodes, rule.replace, where)
            _check_rule(rule, nodes, context, f"{where}: ")
            for node in nodes if rule.choice() != Choice() else ():
                plan.choices[node.name] = plan.choices.get(node.name, Choice()).then(rule.choice())
                plan.selected[node.name] = (*plan.selected.get(node.name, ()), number)


def _tell_of_idle_sets(program: Program, context: Context) -> None:
    """A descriptor serves many models, so this is no error. But a misspelt class or path would go unseen."""
    idle = {name: members for name, members in context.target.sets.items() if members.by_origin}
    for name in (name for node in (program.nodes() if idle else ()) for name in context.matcher.sets_of(node)):
        idle.pop(name, None)
    for name, members in idle.items():
        found = (node.modules if members.module else [node.scope] for node in program.nodes())
        known, what = sorted({each for own in found for each in own} - {""}), "classes" if members.module else "scopes"
        hint = f"Its {what} are {listing(known, 6)}." if known else f"It records no {what}: choose by 'ops' alone."
        context.log.note(f"The target's set '{name}' holds no node of this model. {hint}")


def _replaced(program: Program, context: Context, nodes: list[Node], function: Replace, where: str) -> list[Node]:
    """The nodes that now stand for `nodes`."""
    made = {node.name: replace_node(program, node, function, where) for node in nodes}
    if not any(made.values()):
        raise ConfigError(f"{where} has no effect: its function returned None for {listing(list(made))}.")
    program.approximate = True
    program.tidy()
    if (fault := complaint(serialize.write(program))) and not complaint(context.source):
        raise ConfigError(f"{where}: its replacements leave a graph that is not valid: {fault}")
    serialize.infer_types(program)
    for name in (name for name, parts in made.items() if parts):
        context.log.changed(name, f"replaced by {where}")
    context.log.note("Rules replaced nodes. The result is still compared with the model as it came.")
    return [part for node in nodes for part in made[node.name] or [node]]


def _check_rule(rule: Rule, nodes: list[Node], context: Context, where: str) -> None:
    choice, target = rule.choice(), context.target
    if "float" in (choice.weight_bits, choice.activation_bits) and not target.runtime.float_fallback:
        raise ConfigError(f"{where}target '{target.name}' cannot run a node in float. Give it more bits instead.")
    weighted = [node for node in nodes if weight_indices(node)]
    about_weights = (choice.weight_bits, choice.weight_method, choice.weight_search)
    if rule.quantize and not weighted and any(each is not None for each in about_weights):
        raise ConfigError(
            f"{where}it sets weights, but no node that it selects has any (the first is '{nodes[0].name}')."
        )
    own = {id(each): each for node in weighted if (each := context.matcher.treatment(node)) is not None}
    for treatment in own.values():
        _check_offer(Choice(choice.weight_bits, weight_method=choice.weight_method), [treatment], target, where)
    treatments = [each for node in nodes if (each := context.matcher.treatment(node)) is not None]
    activations = Choice(activation_bits=choice.activation_bits, activation_method=choice.activation_method)
    # A node in no set may yet be folded or fused into one that is.
    _check_offer(activations, treatments or list(context.matcher.treatments.values()), target, where)
    if choice.dynamic and not any(treatment.dynamic for treatment in treatments):
        raise ConfigError(f"{where}target '{target.name}' has no dynamic scales for '{nodes[0].name}' or its like.")


def _check_offer(choice: Choice, treatments: list[OpSet], target: Target, where: str) -> None:
    weights = target.offered(tuple(name for each in treatments for name in (*each.weights, *each.alone)))
    activations = target.offered(tuple(name for each in treatments for name in each.activations))
    asked: list[tuple[str, object, str | None, tuple[Format, ...]]] = [
        ("weights", choice.weight_bits, choice.weight_method, weights),
        ("activations", choice.activation_bits, choice.activation_method, activations),
    ]
    for what, bits, method, offered in asked:
        lacks = f"{where}target '{target.name}' has no"
        if method is not None and method not in (methods := sorted({method_of(each) for each in offered})):
            raise ConfigError(f"{lacks} {method} {what} here. It offers: {', '.join(methods) or 'float'}.")
        widths = sorted({each.bits for each in offered if method in (None, method_of(each))})
        if isinstance(bits, int) and bits not in widths:
            raise ConfigError(f"{lacks} {bits}-bit {what} here. It offers: {', '.join(map(str, widths)) or 'float'}.")
