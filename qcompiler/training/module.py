"""A Program as a torch module, in which each slot of the plan is a trainable quantizer."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qcompiler.errors import ConfigError, suggestion
from qcompiler.interpreter.interpreter import Input, Interpreter
from qcompiler.ir import ops, serialize
from qcompiler.ir import program as ir
from qcompiler.ir.layers import layers, slot_seen, weight_indices
from qcompiler.ir.model import Array, Model
from qcompiler.ir.plan import Slot
from qcompiler.ir.program import Program
from qcompiler.ir.quantizer import Format
from qcompiler.quantizers.grids import within
from qcompiler.targets.conformance import formats_on_offer
from qcompiler.targets.schema import Target
from qcompiler.training import grid_settings
from qcompiler.training.candidates import Candidates, activation_grid, alternatives, weight_grid
from qcompiler.training.quantizers import (
    ROLES,
    Bias,
    Dynamic,
    Start,
    Switchable,
    TrainableQuantizer,
    known_method,
    make_quantizer,
)
from qcompiler.training.settling import settled


class QuantizedModule(Interpreter):
    """A float or quantized ONNX model that can be trained, and written back with `qcompiler.to_onnx`.

    `constants` holds the weights in float, before rounding. `quantizers` holds one module for each grid, which tied
    tensors share. Their settings are part of the `state_dict`, which is all tensors, and loading it restores them.
    """

    def __init__(
        self,
        program: Program,
        weight_training: str = "lsq",
        activation_training: str = "lsq",
        target: Target | None = None,
        candidates: Candidates | None = None,
    ) -> None:
        """`program` is left as it was. Its constants may be off their grids; the integers of its plan are kept."""
        asked = {"weights": weight_training, "activations": activation_training}
        methods = {role: known_method(role, method) for role, method in asked.items()}
        given, program = program, settled(program)
        model = serialize.write(program)
        super().__init__(model.to_proto())
        self.skeleton, self.plan, self.target = Model(model.proto), program.plan, target  # with no large tensors
        self.examples: list[dict[str, Array]] = []  # real input, for `to_onnx` to check with
        self.sources: Sequence[Path] = ()  # files that `to_onnx` must not overwrite
        self.quantizers = nn.ModuleDict()
        self._quantizer_keys: dict[str, str] = {}
        self._methods: dict[str, str] = {}
        tensors = program.tensors()
        for tied in program.plan.ties("activation", "weight", "constant").values():
            self._add_quantizer(tied, tensors, methods)
        self._add_biases(program)
        if candidates is not None and candidates != Candidates():
            self._add_candidates(candidates, tensors, None if target is None else formats_on_offer(given, target))
        for slot in program.plan.slots.values():
            for place in _places(program, slot, tensors[slot.tensor]):
                self.attach(place, _Use(self.quantizers, self._quantizer_keys[slot.tensor], slot.role == "activation"))
        self._weights = {node.inputs[i].name for node in program.nodes() for i in weight_indices(node)}

    def _add_quantizer(self, tied: list[Slot], tensors: Mapping[str, ir.Tensor], methods: Mapping[str, str]) -> None:
        first = min(tied, key=lambda slot: slot.role != "activation")
        key = self._keys[first.tensor]
        self._quantizer_keys |= {slot.tensor: key for slot in tied}
        if first.dynamic:
            self.quantizers[key] = Dynamic()
            return
        assert first.quantizer is not None
        if first.role == "activation":
            largest = min(_largest_scale(slot, tensors[slot.tensor]) for slot in tied)
            start, trains = Start("activations", first.format, first.quantizer, largest_scale=largest), True
        else:
            values = self.constant(first.tensor)
            start, trains = Start("weights", first.format, first.quantizer, tuple(values.shape)), values.requires_grad
        if trains and not any(slot.fixed for slot in tied):
            self._methods[key] = methods[start.role]
        self.quantizers[key] = make_quantizer(start, self._methods.get(key, "ste"))

    def _add_biases(self, program: Program) -> None:
        users: dict[str, list[list[Slot | None]]] = {}
        for layer in layers(program):
            if layer.bias is not None:
                factors = [slot_seen(program, layer.node, tensor) for tensor in (layer.input, layer.weight)]
                users.setdefault(layer.bias.name, []).append(factors)
        for slot in program.plan.of("bias"):
            assert slot.quantizer is not None
            key = self._quantizer_keys[slot.tensor] = self._keys[slot.tensor]
            start = Start("weights", slot.format, slot.quantizer)
            pairs = {
                (self._quantizer_keys[source.tensor], self._quantizer_keys[weight.tensor])
                for source, weight in users.get(slot.tensor, [])
                if source and weight and _is_product(slot, source, weight)
            }
            if len(pairs) == 1:
                self.quantizers[key] = Bias(start, self.quantizers, pairs.pop())
                continue
            self.quantizers[key] = TrainableQuantizer(start)
            for factor in {factor for pair in pairs for factor in pair} & set(self._methods):
                del self._methods[factor]  # one scale cannot follow two products, so those stay as they are
                self.quantizers[factor] = TrainableQuantizer(self._trainable(factor).start)

    def _add_candidates(
        self, asked: Candidates, tensors: Mapping[str, ir.Tensor], offers: Mapping[str, Sequence[Format]] | None
    ) -> None:
        """Each grid that trains gets those of the widths that all of its tensors may have."""
        on_offer: dict[str, set[int]] = {role: set() for role in ROLES}
        for tied in self.plan.ties("activation", "weight").values():
            if (key := self._quantizer_keys[tied[0].tensor]) not in self._methods:
                continue
            start = (own := self._trainable(key)).start
            if start.role == "activations" and start.quantizer.axis is not None:
                continue
            first, *others = (None if offers is None else offers.get(slot.tensor, ()) for slot in tied)
            shared = None if first is None else [each for each in first if all(each in (o or ()) for o in others)]
            formats = alternatives(start, shared)
            on_offer[start.role] |= {start.format.bits, *formats}
            widths = sorted(formats.keys() & set(asked.of(start.role)) - {start.format.bits})
            if starts := [self._start_at(formats[bits], key, tied, tensors) for bits in widths]:
                self.quantizers[key] = Switchable([own, *(make_quantizer(each, self._methods[key]) for each in starts)])
        for role, widths_on_offer in on_offer.items():
            if lacking := sorted(set(asked.of(role)) - widths_on_offer):
                where = f" on target '{self.target.name}'" if self.target else ""
                known = ", ".join(map(str, sorted(widths_on_offer)))
                fix = f"Choose among {known}." if known else "None has a grid that trains: leave the option out."
                raise ConfigError(f"{role[:-1]}_candidates: no {role} can have {lacking[0]} bits{where}. {fix}")

    def _start_at(self, format: Format, key: str, tied: list[Slot], tensors: Mapping[str, ir.Tensor]) -> Start:
        start = self._trainable(key).start
        if start.role == "weights":
            biases = [self.plan.slots[name].integers for name, bias in self._biases().items() if bias.follows(key)]
            values, held = tensors[tied[0].tensor].values, [each for each in biases if each is not None]
            return replace(start, format=format, quantizer=weight_grid(start.quantizer, format, values, held))
        grid = activation_grid(start, format)
        largest = min(_largest_scale(replace(slot, quantizer=grid), tensors[slot.tensor]) for slot in tied)
        return replace(start, format=format, quantizer=grid, largest_scale=largest)

    def _biases(self) -> dict[str, Bias]:
        found = {slot.tensor: self.quantizer(slot.tensor) for slot in self.plan.of("bias")}
        return {name: each for name, each in found.items() if isinstance(each, Bias)}

    def _trainable(self, key: str) -> TrainableQuantizer:
        quantizer = self.quantizers[key]
        assert isinstance(quantizer, TrainableQuantizer)
        return quantizer

    @property
    def device(self) -> torch.device:
        return self._anchor.device

    @property
    def is_float32(self) -> bool:
        """False after `half()`, and on a GPU, whose convolutions round their operands to fewer bits."""
        return self._anchor.is_cpu and self._anchor.element_size() >= 4

    def quantizer(self, tensor: str) -> nn.Module:
        """The quantizer of the ONNX tensor of that name."""
        if tensor not in self._quantizer_keys:
            raise ConfigError(f"the model quantizes no tensor '{tensor}'.{suggestion(tensor, self._quantizer_keys)}")
        return self.quantizers[self._quantizer_keys[tensor]]

    def candidates(self) -> dict[str, tuple[int, ...]]:
        """The widths of each ONNX tensor that has several."""
        return {name: tuple(sorted(each.widths)) for name, each in self._switchable().items()}

    def widths(self) -> dict[str, int]:
        """The active width of each of those tensors."""
        return {name: each.start.format.bits for name, each in self._switchable().items()}

    def switch(self, widths: Mapping[str, int]) -> None:
        """Make these the active widths of the tensors, and of those that share their quantizers."""
        if not isinstance(widths, Mapping):
            raise ConfigError("switch takes a width for each tensor, as in dict.fromkeys(module.candidates(), 4).")
        chosen: dict[Switchable, tuple[str, int]] = {}
        for name, bits in widths.items():
            if not isinstance(quantizer := self.quantizer(name), Switchable):
                raise ConfigError(
                    f"'{name}' has one width only. Ask for more with weight_candidates or activation_candidates; "
                    "module.candidates() lists the tensors that got them."
                )
            if bits not in quantizer.widths:
                raise ConfigError(f"'{name}' has no width {bits!r}. Choose among {sorted(quantizer.widths)}.")
            other, earlier = chosen.setdefault(quantizer, (name, int(bits)))
            if earlier != bits:
                raise ConfigError(f"'{other}' and '{name}' share a quantizer. Give them one width.")
        before, clipped = {each: each.start.format.bits for each in chosen}, self._clipped_biases()
        for quantizer, (_, bits) in chosen.items():
            quantizer.switch(bits)
        if lost := sorted(self._clipped_biases() - clipped):
            for quantizer, bits in before.items():
                quantizer.switch(bits)
            raise ConfigError(
                f"at these widths the bias '{lost[0]}' does not fit an int32. "
                "Give its layer's input or weight fewer bits."
            )

    def _clipped_biases(self) -> set[str]:
        reaches = {name: bias.scale().abs() * bias.start.quantizer.high for name, bias in self._biases().items()}
        return {name for name, reach in reaches.items() if (self.constant(name).abs().flatten() > reach).any()}

    def _switchable(self) -> dict[str, Switchable]:
        found = {name: self.quantizers[key] for name, key in self._quantizer_keys.items()}
        return {name: each for name, each in found.items() if isinstance(each, Switchable)}

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        """Every parameter, once, under "weights", "biases" or "quantizers". Other vectors count as biases."""
        groups: dict[str, list[nn.Parameter]] = {"weights": [], "biases": [], "quantizers": []}
        for name in self.constant_names:
            if isinstance(value := self.constant(name), nn.Parameter):
                is_weight = name in self._weights or sum(size > 1 for size in value.shape) > 1
                groups["weights" if is_weight else "biases"].append(value)
        groups["quantizers"] = [*self.quantizers.parameters(), *self.hooks.parameters()]
        return groups

    def logits_of(self, output: str) -> tuple[str, str, int]:
        """The tensor that a final Softmax, LogSoftmax or Sigmoid reads, that op and its axis; else (output, "", -1)."""
        node = self._producers.get(output)
        while node is not None and node.kind == "Identity":
            node = self._producers.get(node.inputs[0])
        if node is None or node.kind not in ("Softmax", "LogSoftmax", "Sigmoid"):
            return output, "", -1
        return node.inputs[0], node.kind, node.attributes.get("axis", -1)

    @contextlib.contextmanager
    def float_activations(self) -> Iterator[None]:
        """Within this, only constants are quantized."""
        uses = [hook for hook in self.hooks.values() if isinstance(hook, _Use) and hook.is_activation and hook.on]
        try:
            for use in uses:
                use.on = False
            yield
        finally:
            for use in uses:
                use.on = True

    def get_extra_state(self) -> Tensor:
        """The quantizers' settings, as the bytes of a JSON object: safetensors holds nothing but tensors."""
        return grid_settings.packed({key: self._settings(key) for key in self._grids()})

    def set_extra_state(self, state: Tensor) -> None:
        """Remake the quantizers whose settings differ. Their tensors are loaded after this."""
        saved = grid_settings.unpacked(state)
        if saved.keys() != set(self._grids()):
            odd = sorted(saved.keys() ^ set(self._grids()))
            raise ConfigError(f"the checkpoint is of another model: only one of the two quantizes '{odd[0]}'.")
        remade = {key: self._remade(key, own) for key, own in saved.items() if own != self._settings(key)}
        for key, quantizer in remade.items():
            self.quantizers[key] = quantizer.to(self.device).train(self.training)
            self._methods.pop(key, None)
            if saved[key]["method"] is not None:
                self._methods[key] = saved[key]["method"]

    def _grids(self) -> list[str]:
        return [key for key, each in self.quantizers.items() if not isinstance(each, Bias | Dynamic)]

    def _settings(self, key: str) -> dict[str, Any]:
        if not isinstance(own := self._trainable(key), Switchable):
            return grid_settings.of(own.start, self._methods.get(key))
        first, *others = (grid_settings.of(own.at(bits).start, self._methods.get(key)) for bits in own.widths)
        return {**first, "candidates": others}

    def _remade(self, key: str, settings: Mapping[str, Any]) -> TrainableQuantizer:
        start = self._trainable(key).start
        made = [grid_settings.remade(key, start, each) for each in (settings, *settings.get("candidates", ()))]
        return made[0] if len(made) == 1 else Switchable(made)


class _Use(nn.Module):
    """A hook that calls a quantizer without owning it, so that a shared one is in the `state_dict` once."""

    def __init__(self, quantizers: nn.ModuleDict, key: str, is_activation: bool) -> None:
        super().__init__()
        self._place, self.is_activation, self.on = (quantizers, key), is_activation, True

    def forward(self, x: Tensor) -> Any:
        quantizers, key = self._place
        return quantizers[key](x) if self.on else x


def _places(program: Program, slot: Slot, tensor: ir.Tensor) -> list[str | Input]:
    readers = [node for node in tensor.outputs if slot.seen_by(node.name)]
    if slot.readers is None or (len(readers) == len(tensor.outputs) and not program.is_output(tensor)):
        return [slot.tensor]
    return [
        Input(next(output.name for output in node.outputs if output.name), position)
        for node in readers
        for position, operand in enumerate(node.inputs)
        if operand is tensor
    ]


def _largest_scale(slot: Slot, tensor: ir.Tensor) -> float:
    """A grid that starts within the bounds of the Clip that makes its tensor stays within them."""
    clip, quantizer = ir.producer(tensor, "Clip"), slot.quantizer
    if clip is None or quantizer is None or quantizer.axis is not None:
        return math.inf
    low, high = ops.bounds(clip)
    bottom, top = quantizer.dequantize(np.array([quantizer.low, quantizer.high]))
    if math.isinf(high) or bottom < low or top > high or top <= 0:
        return math.inf
    wide = replace(quantizer, scale=quantizer.scale * np.float32(2**20))
    return max(float(within(wide, low, high).scale), float(quantizer.scale))


def _is_product(bias: Slot, source: Slot, weight: Slot) -> bool:
    if bias.quantizer is None or source.quantizer is None or weight.quantizer is None:
        return False
    if source.quantizer.axis is not None or weight.quantizer.block_size:
        return False
    scale, product = bias.quantizer.scale.ravel(), (source.quantizer.scale * weight.quantizer.scale).ravel()
    return scale.size % product.size == 0 and np.allclose(scale.reshape(-1, product.size), product, rtol=1e-4, atol=0)
