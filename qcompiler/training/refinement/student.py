"""The quantized program as a module whose integers, scales and biases learn; and the plan that it stands for."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from qcompiler.interpreter.interpreter import Interpreter
from qcompiler.ir.layers import Layer, layers, weight_axes
from qcompiler.ir.plan import SQUARED, Plan, Slot
from qcompiler.ir.program import Program
from qcompiler.training.module import QuantizedModule
from qcompiler.training.quantizers import LearnedStep, TrainableQuantizer
from qcompiler.training.refinement.integers import LearnedIntegers
from qcompiler.training.writeback import as_array

_FINE_BITS = 8  # an activation of so many keeps its range
_LARGEST_SHARE = 0.5


@dataclass
class Learned:
    """Parameters, by the name of the tensor that each belongs to."""

    integers: dict[str, nn.Parameter] = field(default_factory=dict)
    weight_scales: dict[str, nn.Parameter] = field(default_factory=dict)
    activation_scales: dict[str, nn.Parameter] = field(default_factory=dict)
    biases: dict[str, nn.Parameter] = field(default_factory=dict)

    def groups(self, tensors: Collection[str] | None = None) -> dict[str, list[nn.Parameter]]:
        """Each parameter once; with `tensors`, only theirs."""
        return {
            kind: list(dict.fromkeys(each for name, each in own.items() if tensors is None or name in tensors))
            for kind, own in vars(self).items()
        }


class Student:
    """In eval mode the module starts as exactly the plan. Whatever the user or the target has fixed stays fixed."""

    def __init__(self, program: Program, scales: bool, max_steps: int, device: torch.device) -> None:
        """With `max_steps` of 0, the integers stay."""
        self.program, self.module, self.learned = program, QuantizedModule(program), Learned()
        own = [slot for slot in program.plan.of("weight") if self._is_ours(slot)]
        self._row_axes = {each.weight.name: weight_axes(each.node, each.weight.values)[0] for each in layers(program)}
        self.weights = {slot.tensor: self._with_integers(slot, max_steps) for slot in own}
        self.module.requires_grad_(False).to(device)
        self.layers = [layer for layer in layers(program) if layer.weight.name in self.weights]
        for slot in own:
            if max_steps and not slot.format.table_bits:
                self.learned.integers[slot.tensor] = self.weights[slot.tensor].levels
            if scales and _has_free_scale(slot):
                self.learned.weight_scales[slot.tensor] = self.weights[slot.tensor].log2_gain
        for tied in program.plan.ties("activation", "constant").values():
            quantizer = self.module.quantizer(tied[0].tensor)
            is_free = all(slot.role == "activation" and _has_free_scale(slot) for slot in tied)
            if scales and is_free and isinstance(quantizer, LearnedStep) and tied[0].format.bits < _FINE_BITS:
                self.learned.activation_scales |= {slot.tensor: quantizer.log2_gain for slot in tied}
        self._causes = {bias: layer.weight.name for layer in self.layers if (bias := _free_bias(layer))}
        for name in self._causes:
            if isinstance(held := self.module.constant(name), nn.Parameter):
                self.learned.biases[name] = held

    def _is_ours(self, slot: Slot) -> bool:
        return not slot.fixed and slot.tie is None and isinstance(self.module.quantizer(slot.tensor), LearnedStep)

    def _with_integers(self, slot: Slot, max_steps: int) -> LearnedIntegers:
        old, quantizers = self.module.quantizer(slot.tensor), self.module.quantizers
        assert isinstance(old, LearnedStep)
        values = as_array(self.module.constant(slot.tensor))
        integers = old.start.quantizer.quantize(values) if slot.integers is None else slot.integers
        new = LearnedIntegers(old.start, integers, max_steps, self._row_axes.get(slot.tensor) or 0)
        quantizers[next(key for key, each in quantizers.items() if each is old)] = new
        return new

    @torch.no_grad()
    def units(self, teacher: Interpreter, feeds: Mapping[str, Tensor]) -> dict[Tensor, Tensor]:
        """For scales and biases, a change about as large as the error of their layer's output on `feeds`."""
        found: dict[Tensor, Tensor] = {}
        seen = [layer for layer in self.layers if layer.node.owner is self.program.graph]
        got, wanted = (each.run(feeds, [layer.output.name for layer in seen]) for each in (self.module, teacher))
        for layer in seen:
            pair = (
                each[layer.output.name].movedim(layer.axis, 0).reshape(layer.channels, -1) for each in (got, wanted)
            )
            noise, signal = _sizes(*pair)
            if layer.bias is not None and (bias := self.learned.biases.get(layer.bias.name)) is not None:
                found[bias] = noise
            if (gain := self.learned.weight_scales.get(layer.weight.name)) is not None:
                found[gain] = (noise / signal.clamp(min=1e-30)).median().clamp(max=_LARGEST_SHARE)
        for name, gain in self.learned.weight_scales.items():
            found.setdefault(gain, gain.new_tensor(2.0 ** (1 - self.program.plan.slots[name].format.bits)))
        for name, bias in self.learned.biases.items():
            step = self.weights[self._causes[name]].initial_scale
            found.setdefault(bias, step.abs().mean())
        return found

    def plan(self) -> Plan:
        """The program's plan, with what has been learned."""
        plan, tensors = self.program.plan.copy(), self.program.tensors()
        for slot in plan.slots.values():
            if isinstance(quantizer := self.module.quantizer(slot.tensor), TrainableQuantizer):
                slot.quantizer = quantizer.export()
            if slot.tensor in self.weights:
                slot.integers = self.weights[slot.tensor].integers()
        plan.corrections = {key: each for key, each in plan.corrections.items() if each.bias not in self.learned.biases}
        for name, bias in self.learned.biases.items():
            plan.correct(name, self._causes[name], as_array(bias) - tensors[name].values)
        return plan


def _has_free_scale(slot: Slot) -> bool:
    """A power of two has no near neighbour to move to."""
    chosen = slot.fixed or slot.bounds is not None or slot.search.method not in SQUARED
    return not (chosen or slot.format.power_of_two)


def _free_bias(layer: Layer) -> str | None:
    name = None if layer.bias is None else str(layer.bias.name)
    slot = layer.program.plan.slots.get(name or "")
    return name if slot is None or (not slot.fixed and slot.integers is None) else None


def _sizes(got: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """The root mean square of each row's error, and of its values."""
    noise, signal = (each.float().square().mean(1).sqrt().nan_to_num(0, 0, 0) for each in (got - wanted, wanted))
    return noise, signal
