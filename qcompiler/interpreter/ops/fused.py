"""ONNX Runtime's layers that have an activation built in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from qcompiler.interpreter.ops.convolution import conv
from qcompiler.interpreter.ops.elementwise import hard_sigmoid
from qcompiler.interpreter.ops.linear import gemm
from qcompiler.interpreter.ops.registry import register_op

_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "": lambda y: y,
    "Relu": torch.relu,
    "Sigmoid": torch.sigmoid,
    "Tanh": torch.tanh,
    "Clip": torch.clamp,
    "LeakyRelu": torch.nn.functional.leaky_relu,
    "HardSigmoid": lambda y, alpha=0.2, beta=0.5: hard_sigmoid(y, alpha=alpha, beta=beta),
}


@register_op("FusedConv", domain="com.microsoft")
def fused_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    added: Tensor | None = None,
    *,
    activation: Literal["", "Relu", "Sigmoid", "Tanh", "Clip", "LeakyRelu", "HardSigmoid"] = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Tensor:
    y = conv(x, weight, bias, **attributes)
    return _ACTIVATIONS[activation](y if added is None else y + added, *activation_params)


@register_op("FusedGemm", domain="com.microsoft")
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: Literal["", "Relu", "Sigmoid", "Tanh", "LeakyRelu", "HardSigmoid"] = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    **attributes: Any,
) -> Tensor:
    parameters = (each for each in (activation_alpha, activation_beta) if each is not None)
    return _ACTIVATIONS[activation](gemm(a, b, c, **attributes), *parameters)
