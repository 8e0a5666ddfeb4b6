"""The one definition of a mask: a value that shuts something out of a Softmax or a maximum, and is no signal."""

from __future__ import annotations

import numpy as np

from qcompiler.ir.model import Array

MASK_LEVEL = -1000.0  # exp() of it is zero. On the way to a Softmax, any constant from here down is a mask.
BOUNDLESS = 1e30  # what exporters write for infinity lies beyond it
_ALIKE, _APART, _FAR_APART = 1.02, 50.0, 1e6


def masked(values: Array) -> Array:
    """Where there is a mask's value, an infinity or NaN, told from the values alone.

    Exporters mask with anything from −10,000 to the lowest float, and a regression may give such numbers too. A mask
    stands apart: it is one value far under all the others, or several that are very far under them.
    """
    values = values.astype(np.float32) if values.dtype.itemsize < 4 else values
    if not values.size or (values.min() > MASK_LEVEL and values.max() < BOUNDLESS):
        return np.zeros(values.shape, bool)
    found = ~(np.abs(values) < BOUNDLESS)
    low = (values <= MASK_LEVEL) & ~found
    if not low.any():
        return np.asarray(found)
    nearest, furthest, rest = -float(values[low].max()), -float(values[low].min()), values[~(low | found)]
    if rest.size:
        gap = nearest / max(float(np.abs(rest).max()), 1.0)
        is_mask = gap > _FAR_APART or (gap > _APART and furthest < _ALIKE * nearest)
    else:
        is_mask = values.size > 1 and furthest == nearest
    return np.asarray(found | (low & is_mask))
