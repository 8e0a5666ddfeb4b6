"""Holding a written model to the module that it came from."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from qcompiler.errors import VerificationError
from qcompiler.interpreter.batches import on_device
from qcompiler.ir.model import Array, Model
from qcompiler.measure.quality import decibels
from qcompiler.runtime.session import Session, is_random
from qcompiler.training.module import QuantizedModule
from qcompiler.training.writeback import as_array, evaluating

_SAME = 1e-4  # noise over signal
_TIES = 10.0


def check_agreement(module: QuantizedModule, model: Model, runs: Iterable[Mapping[str, Array]]) -> None:
    """Two right implementations break a tie differently, and that spreads until their rounding errors are unrelated.

    So they may differ by a few times the error of rounding the activations, and on one input by more, but not on all.
    """
    if is_random(model):
        return
    session, fault = Session(model, "unoptimized"), None
    for feeds in runs:
        if (fault := _disagreement(module, session.run(feeds), feeds)) is None:
            break
    if fault:
        raise VerificationError(
            f"the written model differs from the module: {fault}. Remove any hook that changes its results."
        )


def _disagreement(module: QuantizedModule, written: list[Any], feeds: Mapping[str, Array]) -> str | None:
    with evaluating(module):
        tensors = on_device(feeds, module.device)
        own = module.run(tensors, module.output_names)
        with module.float_activations():
            smooth = module.run(tensors, module.output_names)
    for name, output in zip(module.output_names, written, strict=True):
        if isinstance(output, np.ndarray) and output.dtype.kind == "f":
            allowed = _SAME if module.is_float32 and output.dtype.itemsize > 2 else 100 * _SAME
            distance, rounding = _distance(output, own[name]), _distance(output, smooth[name], own[name])
            if distance is not None and rounding is not None and distance > max(allowed, _TIES * rounding):
                return f"{decibels(distance):.1f} dB at output '{name}'"
    return None


def _distance(output: Array, got: Tensor, wanted: Tensor | None = None) -> float | None:
    """Noise over the signal of `output`. None where the shapes differ, as a tie can make them for detections."""
    first, second = as_array(got), output if wanted is None else as_array(wanted)
    if not first.shape == second.shape == output.shape:
        return None
    counted = np.abs(output.astype(np.float64)) < 1e30
    noise = np.nan_to_num(first[counted].astype(np.float64) - second[counted], nan=1e30, posinf=1e30, neginf=1e30)
    return float(np.square(noise).sum() / max(np.square(output[counted], dtype=np.float64).sum(), 1e-20))
