"""Bringing a program to where training starts: rounding its constants then gives the integers of its plan."""

from __future__ import annotations

import numpy as np

from qcompiler.errors import ConfigError
from qcompiler.ir import composites, serialize
from qcompiler.ir.model import Array
from qcompiler.ir.plan import Slot
from qcompiler.ir.program import Program

_CELL = 0.49  # of a step, to each side of a grid point


def settled(program: Program) -> Program:
    """A copy with composite ops spelled out, biases corrected, and each constant where it rounds to its integers."""
    program = serialize.copy(program)
    parts, tensors, plan = composites.lower(program), program.tensors(), program.plan
    for correction in plan.corrections.values():
        if correction.cause in plan.slots:
            tensors[correction.bias].values = tensors[correction.bias].values + correction.shift.astype(np.float32)
    plan.corrections = {}
    for slot in plan.slots.values():
        if slot.readers is not None:
            slot.readers |= {part for part, whole in parts.items() if whole in slot.readers}
        if slot.quantizer is None and not slot.dynamic:
            raise ConfigError(f"'{slot.tensor}' has no quantizer yet: the pipeline must fit ranges before it trains.")
        if slot.role == "bias" and slot.quantizer is not None and slot.integers is None:
            slot.integers = slot.quantizer.quantize(tensors[slot.tensor].values)  # in float64, which torch does not use
            tensors[slot.tensor].values = slot.quantizer.dequantize(slot.integers)
        elif slot.integers is not None and slot.role != "bias":
            tensors[slot.tensor].values = _within_cells(tensors[slot.tensor].values, slot)
    return program


def _within_cells(values: Array, slot: Slot) -> Array:
    """The values nearest to `values` that round to the slot's integers."""
    quantizer, integers = slot.quantizer, slot.integers
    assert quantizer is not None and integers is not None
    centres = quantizer.dequantize(integers)
    reach = np.abs(quantizer.spread(quantizer.scale, values.shape)) * np.float32(_CELL)
    for fallback in (np.clip(values, centres - reach, centres + reach), centres):
        if (right := quantizer.quantize(values) == integers).all():
            break
        values = np.where(right, values, fallback)
    return values
