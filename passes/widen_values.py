"""Of a decoder's layers, those that make attention's values round worst. Where heads share them, they are small."""

from __future__ import annotations

from dataclasses import dataclass

from qcompiler.ir.layers import Layer, layers
from qcompiler.ir.plan import Choice
from qcompiler.ir.program import Program
from qcompiler.job.context import Context, Pass

_ATTENTION = ("Attention", "com.microsoft.GroupQueryAttention", "com.microsoft.MultiHeadAttention")
_VALUES = 2  # the input of each


@dataclass(frozen=True)
class WidenValues(Pass):
    """Under 8 bits, give 8 to a decoder's value layers, if they are a small part of it and no rule sets their width."""

    runs_as = "rewrite"

    most: float = 0.04  # of all layers' weights

    def run(self, program: Program, context: Context) -> None:
        if not (context.streams and context.config.is_narrow):
            return
        made = (Layer.making(program, node.inputs[_VALUES]) for node in program.nodes(*_ATTENTION))
        found, choices = [layer for layer in made if layer is not None], program.plan.choices
        own, whole = (sum(layer.weight.values.size for layer in each) for each in (found, layers(program)))
        for layer in found if own <= self.most * whole else ():
            choices[layer.name] = Choice(weight_bits=8).then(choices.get(layer.name, Choice()))
