"""Matrix products."""

from __future__ import annotations

import torch
from torch import Tensor

from qcompiler.interpreter.ops.registry import register_op

register_op("MatMul")(torch.matmul)


@register_op("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = a.mT if transA and a.ndim > 1 else a, b.T if transB else b
    if not a.is_floating_point():  # addmm would truncate alpha and beta
        return (alpha * (a @ b).double() + (0 if c is None else beta * c.double())).to(a.dtype)
    if c is not None and a.ndim == 2:
        return torch.addmm(c, a, b, beta=beta, alpha=alpha)
    y = a @ b if alpha == 1 else alpha * (a @ b)
    return y if c is None or not beta else y.add(c, alpha=beta)


@register_op("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    result = torch.einsum(equation.replace(" ", ""), *operands)
    return result if result.is_floating_point() else result.to(operands[0].dtype)
