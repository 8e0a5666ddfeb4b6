"""What an output is, told once from the float model's values, its name and the labels, so that it is judged as that."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from qcompiler.ir.model import Array
from qcompiler.measure.errors import are_probabilities, by_channel, finite, unmasked

OutputKind = Literal["integers", "classes", "probability", "map", "embedding", "values", "tokens"]

_GAP = 100.0  # in power, between two groups of channels
_SCORES = re.compile(r"logit|class|prob|seg|mask", re.IGNORECASE)
_EMBEDDING = re.compile(r"embed|feature|pooler|hidden", re.IGNORECASE)
_DECISIVE = 0.8  # the share of values near 0 or 1 that tells probabilities from other numbers between those
_DOMINANT = 0.9  # one column that is the largest so often makes agreement say nothing
_PEAK = 1.0  # deviations by which a trained classifier's best score passes the largest of as many random ones
_MOST_VALUES = 1 << 22  # that are looked at


@dataclass(frozen=True)
class Reading:
    """An output with an `axis` or a `threshold` makes decisions. For the kind "values", that is only a possibility."""

    name: str
    kind: OutputKind = "values"
    axis: int | None = None  # of the classes
    threshold: float | None = None  # of a yes
    background: int | None = None  # the decision that fills most of a map, and does not count where both make it
    # One figure for a whole tensor hides small channels beside large ones (scores beside boxes). So each group of
    # channels that a wide gap in magnitude sets apart, as (axis, channels), is held to its own signal.
    groups: list[tuple[int, Array]] = field(default_factory=list)

    @property
    def decides(self) -> bool:
        return self.kind == "integers" or self.axis is not None or self.threshold is not None

    def decisions(self, values: Array) -> Array:
        if self.threshold is not None:
            return np.asarray(values > self.threshold)
        return values.argmax(self.axis) if self.axis is not None and values.ndim > 1 and values.size else values


def reading_of(name: str, batches: list[Array], labels: Array | None = None) -> Reading:
    """`labels` are given only for the output that they are of."""
    if batches[0].dtype.kind != "f":
        return Reading(name, "integers")
    plain = Reading(name, groups=_channel_groups(batches))
    alike = [each for each in batches if each.size and each.ndim and each.shape[1:] == batches[0].shape[1:]]
    if not alike:
        return plain
    values = np.concatenate(alike[: max(1, _MOST_VALUES // alike[0].size)])
    is_labelled = labels is not None and _are_classes(labels, sum(each.size for each in batches))
    found = _read(plain, finite(values), is_labelled)
    if found.kind == "classes" and values.ndim > 2:
        counts = np.bincount(values.argmax(found.axis).ravel())
        if counts.max() > counts.sum() / 2:
            return replace(found, kind="map", background=int(counts.argmax()))
    return found


def _read(plain: Reading, values: Array, is_labelled: bool) -> Reading:
    axes = sorted(
        (axis for axis in (-1, 1) if values.ndim > 1 and values.shape[axis] > 1), key=values.shape.__getitem__
    )
    for axis in axes:
        if are_probabilities(values, axis) or (values.max() <= 0 and are_probabilities(np.exp(values), axis)):
            return replace(plain, kind="classes", axis=axis)
    is_lone, is_named = values[0].size == 1, bool(_SCORES.search(plain.name))
    in_unit = values.min() > -1e-3 and values.max() < 1 + 1e-3  # a runtime's Sigmoid may pass 1 by a hair
    is_decisive = in_unit and np.mean(np.abs(values - 0.5) > 0.4) > _DECISIVE
    threshold = 0.5 if in_unit else 0.0
    if is_lone:
        return (
            replace(plain, kind="probability", threshold=threshold) if is_labelled or is_named or is_decisive else plain
        )
    if is_labelled and axes:
        return replace(plain, kind="classes", axis=-1 if values.ndim < 4 and -1 in axes else axes[0])
    is_vector = values.ndim == 2
    if _EMBEDDING.search(plain.name) and values.ndim < 4:
        return replace(plain, kind="embedding")
    if is_vector and values.shape[1] > 3 and np.allclose(np.linalg.norm(values, axis=1), 1, atol=1e-3):
        return replace(plain, kind="embedding")
    is_plane = values.ndim == 4 and 1 in (values.shape[1], values.shape[-1]) and values.shape[2] > 1
    if is_decisive or (is_named and (in_unit or is_plane)):
        return replace(plain, kind="probability" if is_vector else "map", threshold=threshold, background=0)
    if is_named and axes:
        return replace(plain, kind="classes", axis=-1 if values.ndim < 4 and -1 in axes else axes[0])
    if not is_vector or plain.groups:
        return plain
    if len(values) > 7 and np.bincount(values.argmax(1)).max() > _DOMINANT * len(values):
        return plain
    return replace(plain, kind="classes" if _is_peaked(values) else "values", axis=-1)


def _is_peaked(values: Array) -> bool:
    """Features behind a Relu have peaks too, but are never negative."""
    (values,) = unmasked(values)
    peaks = (values.max(1) - values.mean(1)) / values.std(1).clip(1e-30)
    return bool(values.min() < 0 and np.median(peaks) > math.sqrt(2 * math.log(values.shape[1])) + _PEAK)


def _are_classes(labels: Array, outputs: int) -> bool:
    """Whole numbers, fewer than the output has values; or as many, and then yes or no."""
    if labels.dtype.kind not in "fiub" or not labels.size or np.any(labels != np.rint(labels.astype(np.float64))):
        return False
    if labels.size == outputs:
        is_binary = bool(np.isin(labels, (0, 1)).all())
        return is_binary and (labels.size == len(labels) or bool((labels.sum(-1) == 1).all()))
    return outputs % labels.size == 0


def _channel_groups(batches: list[Array]) -> list[tuple[int, Array]]:
    first = batches[0]
    if first.ndim < 2 or any(b.ndim != first.ndim or not b.size for b in batches):
        return []
    axes = [axis for axis in {1, first.ndim - 1} if len({batch.shape[axis] for batch in batches}) == 1]
    return [(axis, channels) for axis in sorted(axes) for channels in _split(batches, axis)]


def _split(batches: list[Array], axis: int) -> Iterator[Array]:
    values = np.concatenate([by_channel(unmasked(batch)[0], axis) for batch in batches])
    if len(values) < 8 or are_probabilities(values, 1):  # those have one scale
        return
    power = np.einsum("nc,nc->c", values, values, dtype=np.float64)
    active = np.flatnonzero(np.count_nonzero(values, axis=0) > 0.1 * len(values))
    order = active[np.argsort(power[active])]
    gaps = np.flatnonzero(power[order][1:] > _GAP * power[order][:-1]) + 1
    if len(gaps):
        yield from np.split(order, gaps)
