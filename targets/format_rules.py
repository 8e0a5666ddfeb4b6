"""Whether one quantizer of a file is in a format that the target offers, and if not, why."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from qcompiler.ir.model import Array
from qcompiler.ir.plan import Slot
from qcompiler.ir.quantizer import Format, Quantizer
from qcompiler.targets.schema import Formats

Axes = tuple[int | None, int | None]  # of the channels, and of the blocks


def misfit(slot: Slot, offers: Iterable[Formats], integers: Array | None, axes: Axes = (None, None)) -> str | None:
    """How the slot differs from the nearest format; None if it fits one. `integers` are those of a constant."""
    if (quantizer := slot.quantizer) is None:
        return None
    if not np.all(np.isfinite(quantizer.scale) & (quantizer.scale > 0)):
        return "has a scale that is not a positive number"
    used = None if integers is None else (int(integers.min(initial=0)), int(integers.max(initial=0)))
    size, is_row = quantizer.block_size, bool(quantizer.block_size) and quantizer.scale.shape[quantizer.axis or 0] == 1
    formats = [
        (offer, replace(format, block_size=size) if is_row and offer.whole_rows else format)
        for offer in offers
        for format in offer.expand(block_size=size)
    ]
    formats.sort(key=lambda pair: abs(pair[1].bits - slot.format.bits))  # of two as near, the one of its width
    verdicts = [
        [
            *_storage(slot.format, offer, format),
            *_parameters(quantizer, format),
            *_layout(quantizer, format, axes),
            *_levels(quantizer, format, used),
        ]
        for offer, format in formats
    ]
    nearest = min(verdicts, key=len, default=["is quantized, and the target has no format for it"])
    return "; ".join(nearest) or None


def width(quantizer: Quantizer) -> int:
    """The bits that tell an activation's values apart."""
    steps = quantizer.high - quantizer.low if quantizer.table is None else len(quantizer.table) - 1
    return max(2, steps.bit_length())


def _storage(seen: Format, offer: Formats, format: Format) -> Iterator[str]:
    storage = [bits for bits in sorted(offer.storage) if format.bits <= bits <= max(8, format.storage_bits)]
    if format.signed not in (None, seen.signed) or seen.storage_bits not in storage:
        signs = {True: ["int"], False: ["uint"], None: ["int", "uint"]}[format.signed]
        wanted = " or ".join(f"{sign}{bits}" for sign in signs for bits in storage)
        yield f"is {'int' if seen.signed else 'uint'}{seen.storage_bits}, not {wanted}"
    elif seen.storage_bits < 8 and not seen.table_bits and seen.cast != format.cast:
        yield f"must {'' if format.cast else 'not '}be cast to 8 bits before DequantizeLinear"


def _parameters(quantizer: Quantizer, format: Format) -> Iterator[str]:
    scale, zero_point = quantizer.scale.ravel(), quantizer.zero_point.ravel()
    if format.symmetric and zero_point.any():
        yield f"has zero point {zero_point[zero_point != 0][0]}, not 0"
    if format.power_of_two and (odd := scale[np.frexp(scale)[0] != 0.5]).size:
        yield f"has scale {odd[0]:.6g}, not a power of two"
    low, high = format.levels(quantizer.signed)
    if (span := float(scale.min()) * (high - low)) < format.min_range * 0.999:
        yield f"spans {span:.3g}, under the least range of {format.min_range:g}"


def _layout(quantizer: Quantizer, format: Format, axes: Axes) -> Iterator[str]:
    wanted = f"block of {format.block_size}" if format.block_size else format.granularity
    seen = "tensor" if quantizer.axis is None else "channel"
    seen = f"block of {quantizer.block_size}" if quantizer.block_size else seen
    axis = axes[bool(format.block_size)]
    if seen != wanted and (seen, wanted) != ("tensor", "channel"):  # one scale is the same scale for every channel
        yield f"has a scale per {seen}, not per {wanted}"
    elif quantizer.axis is not None and quantizer.axis != axis:
        yield f"has scales along axis {quantizer.axis}, not {'one scale' if axis is None else f'axis {axis}'}"


def _levels(quantizer: Quantizer, format: Format, used: tuple[int, int] | None) -> Iterator[str]:
    low, high = format.levels(quantizer.signed)
    if (table := quantizer.table) is not None:
        used = int(table.min()), int(table.max())
    if (table is None) != (format.table_bits is None):
        yield "is not a codebook" if table is None else "is a codebook"
    elif table is not None and len(table) > 2**format.bits:
        yield f"has a codebook of {len(table)} entries, over {2**format.bits}"
    elif used is None and (quantizer.low, quantizer.high) != (low, high):
        yield f"has the range {quantizer.low}..{quantizer.high}, not {low}..{high}"
    elif used is not None and not low <= used[0] <= used[1] <= high:
        yield f"holds integers from {used[0]} to {used[1]}, outside {low}..{high}"
