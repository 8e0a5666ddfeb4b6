"""Starting a quantized file's weights from the float model's, which still know where in its step each one lay."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from qcompiler.ir.plan import Slot
from qcompiler.ir.program import Program, Tensor
from qcompiler.qdq.counterparts import Pool, layer_of, rescaled

_MOST_STEPS = 1.5  # of rms distance; rounding to nearest gives 0.3, and with error feedback up to about 1
_MOST_SHARE = 0.5  # of the weights' power; unrelated weights leave all of it unexplained
_AS_GOOD = 1.25


def start_from(program: Program, original: Program) -> list[str]:
    """Replace the quantized weights' values with the float ones, where those fit. Returns the names of the others.

    The plan's integers stay, and so decide how each weight rounds.
    """
    pool, tensors = Pool([original]), program.tensors()
    return [slot.tensor for slot in program.plan.of("weight") if not _take(program, tensors[slot.tensor], slot, pool)]


def _take(program: Program, tensor: Tensor, slot: Slot, pool: Pool) -> bool:
    """Folding BatchNormalization and balancing channels have given the weights gains, which are found again."""
    if (found := pool.find(slot, tensor)) is None or (quantizer := slot.quantizer) is None:
        return False
    integers = quantizer.quantize(tensor.values) if slot.integers is None else slot.integers
    stored = quantizer.dequantize(integers)
    step = np.maximum(np.abs(quantizer.spread(quantizer.scale, stored.shape)), 1e-30)
    if quantizer.table is not None:
        step = step * np.diff(quantizer.table.astype(np.float32)).max(initial=1)
    fits = [(found.values, _AS_GOOD)]
    if (layer := layer_of(program, tensor)) is not None:
        fits.append((rescaled(layer, replace(slot, integers=integers), found.values)[0], 1))
    errors = [np.mean(np.minimum(np.square((values - stored) / step), 1e4)) / favour for values, favour in fits]
    if not min(errors) <= min(_MOST_STEPS**2, _MOST_SHARE * np.mean(np.square(stored / step))):
        return False
    tensor.values, slot.integers = np.ascontiguousarray(fits[np.argmin(errors)][0], np.float32), integers
    return True
