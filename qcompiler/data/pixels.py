"""Preprocessing for images that come as arrays."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from qcompiler.data.casting import is_numeric
from qcompiler.data.columns import Column
from qcompiler.data.preprocess import CHOICES, Layout, Preprocess, changes_values, layout_of, normalize, states_scale
from qcompiler.data.readings import can_read
from qcompiler.data.spec import Array, InputSpec, is_float, shape_text
from qcompiler.errors import DataError


class _Preprocessed(Column):
    """A column whose last three axes are an image, with its channels moved and its values normalized."""

    def __init__(self, source: Column, have: Layout, want: Layout, preprocess: Preprocess | None) -> None:
        self._source, self._preprocess = source, preprocess
        self._from, self._to = (-3 if layout == "nchw" else -1 for layout in (have, want))
        self.shape = np.moveaxis(np.broadcast_to(0, source.shape), self._from, self._to).shape
        self.dtype = np.dtype(np.float32) if preprocess else source.dtype

    def whole(self) -> Array:
        return self._apply(self._source.whole())

    def rows(self, start: int, stop: int) -> Array:
        return self._apply(self._source.rows(start, stop)) if len(self.shape) > 3 else super().rows(start, stop)

    def _apply(self, pixels: Array) -> Array:
        pixels = np.moveaxis(pixels, self._from, self._to)
        return normalize(pixels, self._to, self._preprocess) if self._preprocess else pixels


def preprocessed(columns: dict[str, Column], specs: Sequence[InputSpec], preprocess: Preprocess) -> dict[str, Column]:
    """The columns, with `preprocess` applied to those that are images."""
    if preprocess.resize or preprocess.crop:
        raise DataError("--resize and crop apply to image files, and this data is arrays. Resize the arrays instead.")
    if preprocess.letterbox or preprocess.bgr or preprocess.fill is not None:
        raise DataError("--letterbox, --fill and --bgr apply to image files, and this data is arrays. Leave them out.")
    scales = changes_values(preprocess)
    if not scales and not preprocess.layout:
        return columns
    images = _image_inputs(columns, specs)
    floats = [spec for spec in images if is_float(np.dtype(spec.dtype))]
    if not (floats if scales else images):
        takes = ", ".join(f"{spec.name!r} takes {np.dtype(spec.dtype)} {shape_text(spec.shape)}" for spec in specs)
        options = "--preprocess, --mean and --std apply to float" if scales else "--layout applies to"
        raise DataError(f"{options} images, but input {takes}. Leave the option out.")
    changed = {
        spec.name: _for_input(columns[spec.name], spec, preprocess, scales and spec in floats) for spec in images
    }
    return columns | changed


def scale_warnings(columns: dict[str, Column], specs: Sequence[InputSpec], preprocess: Preprocess) -> list[str]:
    """Signs that the pixels are normalized twice, or not at all."""
    found = []
    for spec in _image_inputs(columns, specs):
        column = columns[spec.name]
        if not is_float(np.dtype(spec.dtype)) or not column.nbytes:
            continue
        if column.dtype == np.uint8 and not states_scale(preprocess):
            found.append(
                f"The data for float input {spec.name!r} is uint8, and is fed as it is, in 0..255. "
                f"Say what the model expects: {CHOICES}."
            )
        elif is_float(column.dtype) and changes_values(preprocess) and preprocess.preset != "raw":
            values = column.rows(0, min(4, column.shape[0]))
            if values.min() < 0 or values.max() <= 1:
                found.append(
                    f"Preprocessing expects pixels in 0..255, but the data for {spec.name!r} spans "
                    f"{values.min():.3g}..{values.max():.3g}. If it is normalized already, leave preprocessing out."
                )
    return found


def _image_inputs(columns: dict[str, Column], specs: Sequence[InputSpec]) -> list[InputSpec]:
    """The inputs that are plainly images, or if there are none, those that could be."""
    able = [spec for spec in specs if len(columns[spec.name].shape) >= 3 and is_numeric(columns[spec.name].dtype)]
    ranked = [spec for spec in able if spec.shape is None or len(spec.shape) == 4]
    return [spec for spec in ranked if layout_of(spec)] or ranked or [spec for spec in able if layout_of(spec)]


def _for_input(column: Column, spec: InputSpec, preprocess: Preprocess, scales: bool) -> Column:
    model = layout_of(spec)
    have = preprocess.layout or model or "nchw"
    other: Layout = "nhwc" if have == "nchw" else "nchw"
    wants = [model or have, other] if preprocess.layout else [have]
    views = [_Preprocessed(column, have, want, preprocess if scales else None) for want in wants]
    view = next((view for view in views if can_read(view.shape, spec)), None)
    if view is None and preprocess.layout:
        raise DataError(
            f"the data has shape {shape_text(column.shape)} and --layout says that it is {have}, but input "
            f"{spec.name!r} takes {shape_text(spec.shape)}. Check the size; --layout names the data's layout."
        )
    return view or views[0]
