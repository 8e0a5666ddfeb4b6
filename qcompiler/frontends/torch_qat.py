"""A module from quantization-aware training with `torch.ao`: its fake quantizers become Q/DQ nodes."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import onnx
import torch

from qcompiler.frontends.dynamo import OPSET
from qcompiler.ir.model import graphs
from qcompiler.ir.ops import QUANTIZERS

_FAKE_QUANTIZER = ("fake_quant_enabled", "activation_post_process", "scale", "zero_point", "quant_min", "quant_max")


@dataclass(frozen=True)
class _Grid:
    scale: torch.Tensor
    zero_point: torch.Tensor
    axis: int | None
    ends: tuple[int, int] | None  # if it is narrower than its type
    is_weight: bool


def freeze(module: torch.nn.Module) -> bool:
    """Make a borrowed module's fake quantizers export as they stand, and pass values on unchanged when it is run.

    Returns whether it has any. One that is off, has seen no data, or has no 8-bit form is left to calibration.
    """
    found = False
    for path, part in module.named_modules():
        if all(hasattr(part, name) for name in _FAKE_QUANTIZER):
            found = True
            grid = _grid(part, is_weight=path.endswith("weight_fake_quant"))
            vars(part)["forward"] = functools.partial(_fake_quantize, grid)
        elif hasattr(part, "weight_fake_quant") and hasattr(part, "freeze_bn"):
            _fold_norm(part)
    return found


def _grid(part: Any, is_weight: bool) -> _Grid | None:
    observer = part.activation_post_process
    low, high = int(observer.quant_min), int(observer.quant_max)
    dtype = torch.int8 if low < 0 else torch.uint8
    whole = torch.iinfo(dtype)
    is_blank = bool((part.scale == 1).all()) and not torch.isfinite(getattr(observer, "min_val", part.scale)).any()
    is_whole = bool((part.zero_point == part.zero_point.round()).all())
    if not part.fake_quant_enabled[0] or is_blank or not is_whole or low < whole.min or high > whole.max:
        return None
    scale, zero_point = part.scale.detach().float().squeeze(), part.zero_point.detach().to(dtype).squeeze()
    ends = None if (low, high) == (whole.min, whole.max) else (low, high)
    return _Grid(scale, zero_point, int(part.ch_axis) if scale.ndim else None, ends, is_weight)


def _fake_quantize(grid: _Grid | None, x: torch.Tensor) -> torch.Tensor:
    if grid is None:
        return x
    scale, zero_point, ends, axis = grid.scale, grid.zero_point, grid.ends, grid.axis
    if ends is not None and grid.is_weight:  # on a constant, this is folded away
        shape = [-1 if each == axis else 1 for each in range(x.ndim)]
        low, high = (((end - zero_point.float()) * scale).reshape(shape) for end in ends)
        x = torch.minimum(torch.maximum(x, low), high)
    if not torch.compiler.is_exporting():
        return x

    def node(op: str, inputs: list[torch.Tensor], dtype: torch.dtype, **attributes: Any) -> torch.Tensor:
        return torch.onnx.ops.symbolic(f"::{op}", inputs, attributes, dtype=dtype, shape=x.shape, version=OPSET)

    layout = {} if axis is None else {"axis": axis}
    integers = node("QuantizeLinear", [x, scale, zero_point], zero_point.dtype, **layout)
    if ends is not None and not grid.is_weight:
        integers = node("Clip", [integers, *(torch.tensor(end, dtype=integers.dtype) for end in ends)], integers.dtype)
    return node("DequantizeLinear", [integers, scale, zero_point], torch.float32, **layout)


def _fold_norm(part: Any) -> None:
    """Such a layer rounds its weight with the norm's gain in it, and then divides by that gain and normalizes."""
    norm = part.bn
    gain = norm.weight / torch.sqrt(norm.running_var + norm.eps)
    weight = part.weight * gain.reshape(-1, *[1] * (part.weight.ndim - 1))
    bias = norm.bias + gain * ((0 if part.bias is None else part.bias) - norm.running_mean)
    part._parameters.update(weight=torch.nn.Parameter(weight, False), bias=torch.nn.Parameter(bias, False))
    is_dense = isinstance(part, torch.nn.Linear)
    product = torch.nn.functional.linear if is_dense else part._conv_forward

    def folded(x: torch.Tensor) -> torch.Tensor:
        return product(x, part.weight_fake_quant(part.weight), part.bias)

    vars(part).update(dict.fromkeys(["forward"] if is_dense else ["_forward_approximate", "_forward_slow"], folded))


def unrounded(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model as its frozen module runs. With rounding, a tie that falls the other way would fail the comparison."""
    plain = onnx.ModelProto()
    plain.CopyFrom(model)
    for graph in graphs(plain.graph):
        del graph.value_info[:]
        integers = {node.output[0] for node in graph.node if node.op_type == "QuantizeLinear"}
        for node in graph.node:
            if node.op_type in QUANTIZERS or (node.op_type == "Clip" and node.input[0] in integers):
                node.op_type = "Identity"
                del node.input[1:], node.attribute[:]
    return plain
