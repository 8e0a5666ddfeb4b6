"""How ONNX element types are held in torch."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
import onnx
import torch
from onnx import TensorProto
from torch import Tensor

from qcompiler.ir.masks import masked

# torch has no arithmetic on sub-byte or wide unsigned integers, and gloo cannot send int16: wider types hold them.
DTYPES: dict[int, torch.dtype] = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.BFLOAT16: torch.bfloat16,
    TensorProto.BOOL: torch.bool,
    TensorProto.INT2: torch.int8,
    TensorProto.UINT2: torch.uint8,
    TensorProto.INT4: torch.int8,
    TensorProto.UINT4: torch.uint8,
    TensorProto.INT8: torch.int8,
    TensorProto.UINT8: torch.uint8,
    TensorProto.INT16: torch.int32,
    TensorProto.UINT16: torch.int32,
    TensorProto.INT32: torch.int32,
    TensorProto.UINT32: torch.int64,
    TensorProto.INT64: torch.int64,
    TensorProto.UINT64: torch.int64,
}
ElementType = Literal[1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13, 16, 21, 22, 25, 26]  # the keys above
FloatType = Literal[1, 10, 11, 16]

INTEGER_RANGES: dict[int, tuple[int, int]] = {
    TensorProto.INT2: (-2, 1),
    TensorProto.UINT2: (0, 3),
    TensorProto.INT4: (-8, 7),
    TensorProto.UINT4: (0, 15),
    TensorProto.INT8: (-128, 127),
    TensorProto.UINT8: (0, 255),
    TensorProto.INT16: (-32768, 32767),
    TensorProto.UINT16: (0, 65535),
    TensorProto.UINT32: (0, 2**32 - 1),
}

_WIDER = {torch.int16: torch.int32, torch.uint16: torch.int32, torch.uint32: torch.int64, torch.uint64: torch.int64}


def as_tensor(value: Any) -> Tensor:
    """A tensor, or a copy of an array, in the torch type that holds its ONNX type."""
    if isinstance(value, Tensor):
        return value.to(_WIDER[value.dtype]) if value.dtype in _WIDER else value
    array = np.asarray(value)
    dtype = DTYPES[onnx.helper.np_dtype_to_tensor_dtype(array.dtype)]
    carrier = np.float32 if dtype is torch.bfloat16 else torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
    return torch.from_numpy(array.astype(carrier, order="C")).to(dtype)


def ints(operand: Tensor | None) -> list[int]:
    """The numbers in a shape, axes or pads operand; none if it is left out."""
    return [] if operand is None else [int(number) for number in operand.reshape(-1).tolist()]


def number_or_tensor(operand: Tensor) -> Any:
    """A Python number, for which torch has faster kernels, where that costs no gradient and no wait for a device."""
    return operand.item() if operand.is_cpu and operand.numel() == 1 and not operand.requires_grad else operand


def at_least_float32(x: Tensor) -> Tensor:
    return x if x.dtype is torch.float64 else x.float()


def mask_of(value: Tensor) -> Tensor:
    """Where `ir.masks.masked` holds."""
    return torch.as_tensor(masked(at_least_float32(value.detach()).cpu().numpy()), device=value.device)
