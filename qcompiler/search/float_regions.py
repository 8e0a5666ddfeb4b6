"""Which stretches of a model's steps run in float, given what each step takes on integers and in float."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from qcompiler.ir.model import Array

# A border costs conversions and changes of layout, which neither model's profile has. So each guess is warier than the
# last: (a border of the mean size, as a share of the float model's time; the factor on the integer steps' times).
_GUESSES = ((0.01, 1.0), (0.03, 1.1), (0.06, 1.3), (0.1, 1.6))


def widening(integer_ms: Array, float_ms: Array, live_bytes: Array) -> Iterator[Array]:
    """Masks of the steps to run in float, each wider than the last, short of all of them."""
    crossing = np.minimum(live_bytes[:-1], live_bytes[1:]) / max(live_bytes.mean(), 1)
    chosen = np.zeros(len(float_ms), bool)
    for toll, factor in _GUESSES:
        times = np.stack([np.where(chosen, np.inf, factor * integer_ms), float_ms], 1)
        wider = _quickest(times, toll * float_ms.sum() * crossing)
        if chosen.sum() < wider.sum() < len(wider):
            yield wider
        chosen = wider


def _quickest(times: Array, borders: Array) -> Array:
    """Viterbi's algorithm, over `times` of (steps, 2). `borders` is what a change between two neighbours costs."""
    totals, changes = times[0], []
    for own, border in zip(times[1:], borders, strict=True):
        changed = totals[::-1] + border
        changes.append(changed < totals)
        totals = np.minimum(totals, changed) + own
    path = [int(totals.argmin())]
    for change in reversed(changes):
        path.append(path[-1] ^ int(change[path[-1]]))
    return np.array(path[::-1], bool)
