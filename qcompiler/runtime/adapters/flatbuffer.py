"""A .tflite file in memory, and how its inputs and outputs differ from the ONNX model's."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qcompiler.errors import ModelError
from qcompiler.ir.model import Array


@dataclass(frozen=True)
class End:
    """An input or an output. With a scale, real = scale × (integer − zero_point)."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    channels_last: bool  # the ONNX model's axis 1 is last here
    scale: float | None
    zero_point: int | None
    source_dtype: str  # in the ONNX model

    @property
    def _is_rescaled(self) -> bool:
        return self.scale is not None and "float" in self.source_dtype

    def encoded(self, array: Array) -> Array:
        if self.channels_last:
            array = np.moveaxis(array, 1, -1)
        if array.shape != self.shape:
            raise ModelError(
                f"a .tflite file has fixed sizes: input '{self.name}' is {self.shape}, and a sample is {array.shape}. "
                "Give samples of the one size that you will run."
            )
        if self._is_rescaled:
            limits, steps = np.iinfo(self.dtype), np.rint(array.astype(np.float32) / np.float32(self.scale))
            array = np.clip(steps + self.zero_point, limits.min, limits.max)
        return np.asarray(array, self.dtype, order="C")

    def decoded(self, array: Array) -> Array:
        array = np.reshape(array, self.shape)
        if self._is_rescaled:
            array = (array.astype(np.float32) - np.float32(self.zero_point)) * np.float32(self.scale)
        return np.asarray(np.moveaxis(array, -1, 1) if self.channels_last else array, self.source_dtype)

    def __str__(self) -> str:
        layout = ", channels moved last" if self.channels_last else ""
        grid = "" if self.scale is None else f", scale {self.scale:.9g}, zero point {self.zero_point}"
        return f"'{self.name}': {self.dtype} {list(self.shape)}{layout}{grid}"


@dataclass(frozen=True)
class Flatbuffer:
    content: bytes
    inputs: tuple[End, ...]
    outputs: tuple[End, ...]
    float_ops: dict[str, int]  # but for those that convert to and from integers
    products: int  # the multiplications of its layers in one run
    ranges: dict[str, tuple[float, float]]  # that the inputs which it quantizes are clipped to
    warnings: tuple[str, ...]
