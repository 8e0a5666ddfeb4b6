"""Grids of other widths for a quantizer to switch to. They are made from its own, so they need no data."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from qcompiler.documents import Document, Many
from qcompiler.ir.model import Array
from qcompiler.ir.plan import Search
from qcompiler.ir.quantizer import Format, Quantizer
from qcompiler.quantizers import grids
from qcompiler.quantizers.weights import fit_constant
from qcompiler.targets.matching import choose, method_of
from qcompiler.targets.schema import Width
from qcompiler.training.quantizers import Start

_BIAS_REACH = 2**30  # half of an int32, which leaves room for the sums


class Candidates(Document):
    """The widths that a module's quantizers hold beside their own."""

    weight_candidates: Many[Width] = ()
    activation_candidates: Many[Width] = ()

    def of(self, role: str) -> tuple[int, ...]:
        return self.weight_candidates if role == "weights" else self.activation_candidates


def alternatives(start: Start, offered: Collection[Format] | None) -> dict[int, Format]:
    """By width, the formats that could take the place of its own: those `offered` or, with no target, its like."""
    own = start.format
    usable = tuple(
        format
        for format in (_unbound(own) if offered is None else offered)
        if (format.granularity, format.block_size) == (own.granularity, own.block_size)
        and not (format.table_bits and start.role == "activations")  # its table would take data to fit
    )
    return {format.bits: choose(usable, format.bits, _method(usable, format.bits, own)) for format in usable}


def _method(formats: Sequence[Format], bits: int, own: Format) -> str | None:
    """The quantizer's own method, if that comes at this width."""
    return method_of(own) if any(each.bits == bits and method_of(each) == method_of(own) for each in formats) else None


def _unbound(own: Format) -> list[Format]:
    narrow = [replace(own, bits=bits, storage_bits=8, cast=False) for bits in range(2, 9)]
    wide = [replace(own, bits=bits, storage_bits=16, cast=False, limit=None, table_bits=None) for bits in range(9, 17)]
    return narrow + wide


def weight_grid(own: Quantizer, format: Format, values: Array, biases: Sequence[Array]) -> Quantizer:
    """The grid of least squared error, but none so fine that the integers of its `biases` would outgrow an int32."""
    least: Array | float = 0.0
    for integers in biases:
        largest = np.abs(integers.astype(np.float64)).reshape(-1, own.scale.size).max(0)
        least = np.maximum(least, np.abs(own.scale).ravel() * largest / _BIAS_REACH)
    return fit_constant(values, format, own.axis, Search(), least=least)


def activation_grid(start: Start, format: Format) -> Quantizer:
    """Over the same range, so that a grid that stands for a Relu, or lies within a Clip, still does."""
    own = start.quantizer
    low, high = map(float, own.dequantize(np.array([own.low, own.high])))
    grid = grids.covering(format, low, high)
    return grid if format.power_of_two or np.isinf(start.largest_scale) else grids.within(grid, low, high)
