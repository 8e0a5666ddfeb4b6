"""Holding a written model to the module that it came from."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from qcompiler.errors import VerificationError
from qcompiler.interpreter.batches import on_device
from qcompiler.ir.model import Array, Model
from qcompiler.measure.errors import decibels, noise_share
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
            got, unrounded = as_array(own[name]), as_array(smooth[name])
            if not output.shape == got.shape == unrounded.shape:  # as a tie can make them for detections
                continue
            if (distance := noise_share(output, got)) > max(allowed, _TIES * noise_share(got, unrounded)):
                return f"{decibels(distance):.1f} dB at output '{name}'"
    return None
