"""One set of integers for a weight that layers read in two ways, as an embedding and the output layer tied to it do."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from qcompiler.fitting.layers import refitted_layers, weighted_layers
from qcompiler.ir.model import Array
from qcompiler.ir.plan import Slot
from qcompiler.ir.program import Program
from qcompiler.ir.quantizer import Format
from qcompiler.ir.sharing import equal_groups
from qcompiler.job.context import Context, Pass
from qcompiler.log import listing
from qcompiler.quantizers.weights import fit_constant

Tie = list[tuple[Slot, bool]]  # each with whether it holds the transpose of the first


@dataclass(frozen=True)
class TieWeights(Pass):
    """Put 8-bit weights that are equal, or each other's transpose, on one grid, so that the file holds them once.

    The grid has one scale if their channels lie along different axes. Under 8 bits that would lose too much, and two
    copies are no larger than this one. Rounding is to nearest: error feedback serves one reader at the other's cost.
    In a decoder, at any width, the table takes the grid of the output layer, whose scales lie along its rows.
    """

    runs_as = "fit"
    optional = True

    def run(self, program: Program, context: Context) -> None:
        if context.decoder is not None:
            _tie_tables(program, context)
        for group in ties(program, context):
            first, *others = dict.fromkeys(slot.tensor for slot, _ in group)
            _tie(group, program.tensors()[first].values)
            context.log.changed(first, f"shares its integers with {listing(others)}")


def ties(placed: Program, context: Context) -> Iterator[Tie]:
    """The weights that this compile will tie."""
    fits_each_layer = context.config.effort == "max" or refitted_layers(placed, context)
    if fits_each_layer or context.decoder or not any(isinstance(step, TieWeights) for step in context.pipeline):
        return
    tensors, slots = placed.tensors(), [slot for slot in placed.plan.of("weight") if _is_plain(slot)]
    views = [((slot, False), tensors[slot.tensor].values) for slot in slots]
    views += [((slot, True), values.T) for (slot, _), values in views if values.ndim == 2]
    done: set[str] = set()
    for group in equal_groups(views):  # a tie with a transpose in it is found from both sides
        names, signs = {s.tensor for s, _ in group}, {(s.format.signed, s.format.symmetric) for s, _ in group}
        if len(names) > 1 and len(signs) == 1 and not names & done:
            done |= names
            yield group


def _tie_tables(program: Program, context: Context) -> None:
    slots = program.plan.slots
    tables = [node.inputs[0] for node in program.nodes("Gather") if node.inputs[0].name in slots]
    for layer, head in weighted_layers(program):
        for tensor in (each for each in tables if each is not layer.weight and each.shape[0] == layer.channels):
            table, values, format = slots[tensor.name], tensor.values, head.format
            alike = (each for each in table.candidates if each.block_size and _kind(each) == _kind(format))
            own = next(alike, None) if head.axis is not None and not table.fixed else None
            is_ruled = any(node.name in program.plan.selected for node in tensor.outputs) and own != table.format
            if own is None or is_ruled or not np.array_equal(values, layer.matrix[0]):
                continue
            table.format, table.axis = replace(own, block_size=format.block_size or layer.in_channels), 1
            rows = fit_constant(values, replace(table.format, limit=format.limit), 1, head.search)
            table.quantizer, table.integers = rows, rows.quantize(values)
            is_turned = head.axis == (not format.block_size)
            scale, zero_point = (
                np.ascontiguousarray(each.T if is_turned else each) if format.block_size else each.ravel()
                for each in (rows.scale, rows.zero_point)
            )
            head.quantizer = replace(
                rows, scale=scale, zero_point=zero_point, axis=head.axis, block_size=format.block_size
            )
            head.integers = layer.from_matrix(table.integers[None])
            context.log.changed(table.tensor, f"shares its integers with '{head.tensor}'")


def _kind(format: Format) -> tuple[object, ...]:
    return format.bits, format.signed, format.symmetric, format.table_bits


def _is_plain(slot: Slot) -> bool:
    format = slot.format
    return not slot.fixed and format.bits == 8 and not format.table_bits and not format.block_size


def _tie(group: Tie, values: Array) -> None:
    narrowest = min((slot for slot, _ in group), key=lambda slot: slot.format.levels(True)[1])
    axes = {1 - slot.axis if turned and slot.axis is not None else slot.axis for slot, turned in group}
    axis = axes.pop() if len(axes) == 1 else None
    format = replace(narrowest.format, granularity="tensor") if axis is None else narrowest.format
    quantizer = fit_constant(values, format, axis, narrowest.search)
    integers = quantizer.quantize(values)
    for slot, turned in group:
        slot.format, slot.axis = format, None if axis is None else slot.axis
        slot.quantizer, slot.integers = replace(quantizer, axis=slot.axis), integers.T.copy() if turned else integers
