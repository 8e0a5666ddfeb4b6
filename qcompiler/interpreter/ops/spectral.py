"""Fourier transforms and their windows."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from qcompiler.interpreter.ops.dtypes import DTYPES, ElementType, at_least_float32
from qcompiler.interpreter.ops.registry import register_op


def _as_complex(x: Tensor) -> Tensor:
    """ONNX keeps the real part, and the imaginary one if any, along the last axis."""
    return torch.view_as_complex(F.pad(at_least_float32(x), (0, 2 - x.shape[-1])).contiguous())


@register_op("STFT")
def stft(
    signal: Tensor, step: Tensor, window: Tensor | None = None, length: Tensor | None = None, *, onesided: int = 1
) -> Tensor:
    size = len(window) if window is not None else signal.shape[1] if length is None else int(length)
    frames = _as_complex(signal if signal.ndim == 3 else signal.unsqueeze(-1)).unfold(1, size, int(step))
    spectrum = torch.fft.fft(frames if window is None else frames * window.to(frames.dtype))
    return torch.view_as_real(spectrum[..., : size // 2 + 1] if onesided else spectrum).to(signal.dtype)


@register_op("DFT")
def dft(
    x: Tensor,
    length: Tensor | None = None,
    axis_operand: Tensor | None = None,
    *,
    axis: int = 1,  # an attribute before opset 20, and an operand since
    inverse: int = 0,
    onesided: int = 0,
    opset: int,
) -> Tensor:
    if opset >= 20:
        axis = -2 if axis_operand is None else int(axis_operand)
    signal, size, dim = _as_complex(x), None if length is None else int(length), axis % x.ndim
    if inverse and onesided:
        real: Tensor = torch.fft.irfft(signal, size, dim)
        return real.unsqueeze(-1).to(x.dtype)
    spectrum = (torch.fft.ifft if inverse else torch.fft.fft)(signal, size, dim)
    spectrum = spectrum.narrow(dim, 0, spectrum.shape[dim] // 2 + 1) if onesided else spectrum
    return torch.view_as_real(spectrum).to(x.dtype)


def _cosine_window(*coefficients: float) -> Callable[..., Tensor]:
    def op(size: Tensor, *, output_datatype: ElementType = 1, periodic: int = 1) -> Tensor:
        angles = torch.arange(int(size), dtype=torch.float64) * 2 * math.pi / max(int(size) - (not periodic), 1)
        terms = [weight * torch.cos(order * angles) for order, weight in enumerate(coefficients)]
        return torch.stack(terms).sum(0).to(DTYPES[output_datatype])

    return op


register_op("BlackmanWindow")(_cosine_window(0.42, -0.5, 0.08))
register_op("HannWindow")(_cosine_window(0.5, -0.5))
