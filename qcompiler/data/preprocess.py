"""How pixels become a model's input: size, layout and normalization."""

from __future__ import annotations

import re
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, field_validator, model_validator

from qcompiler.data.spec import Array, InputSpec, fixed
from qcompiler.errors import DataError

Layout = Literal["nchw", "nhwc"]
Size = PositiveInt | tuple[PositiveInt, PositiveInt]

IMAGE_CHANNELS = (1, 3, 4)
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CHOICES = (
    "--preprocess imagenet (ImageNet's mean and std), --preprocess unit (pixels in 0..1), "
    "--preprocess raw (pixels in 0..255), or --mean and --std"
)


class Preprocess(BaseModel):
    """What to do to images before the model sees them. A bare string is a preset.

    Attributes:
        preset: `unit` divides pixels by 255, `imagenet` then applies ImageNet's mean and std, `raw` does neither.
        mean: Subtracted after the preset's scaling; one number, or one per channel. Without a preset, `mean` and
            `std` are in 0..255 if any of their numbers is above 1, and in 0..1 otherwise.
        std: Divides what is left.
        resize: The length of an image's shorter side, or its (height, width).
        crop: The size cut from the centre after that. The model's own size, where it has one.
        layout: The layout of array data. For image files, the model's layout where its shape does not tell.
        letterbox: Scale an image file to fit inside the size, and pad it evenly, where it would be cut to fill it.
        fill: The grey level of that padding, in 0..255. By default 114, as YOLO has it.
        bgr: Give an image file's channels as blue, green, red. A `mean` and `std` are then in that order too.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    preset: Literal["imagenet", "unit", "raw"] | None = None
    mean: Annotated[tuple[float, ...], Field(min_length=1)] | None = None
    std: Annotated[tuple[Annotated[float, Field(gt=0)], ...], Field(min_length=1)] | None = None
    resize: Size | None = None
    crop: Size | None = None
    layout: Layout | None = None
    letterbox: bool | None = None
    fill: Annotated[int, Field(ge=0, le=255)] | None = None
    bgr: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_preset(cls, value: object) -> object:
        return {"preset": value} if isinstance(value, str) else value

    @field_validator("preset", "layout", mode="before")
    @classmethod
    def _any_case(cls, value: object) -> object:
        return value.strip().lower() if isinstance(value, str) else value

    @field_validator("mean", "std", mode="before")
    @classmethod
    def _numbers(cls, value: object) -> object:
        if isinstance(value, str):
            return re.findall(r"[^\s,()\[\]]+", value)
        if hasattr(value, "tolist"):
            return np.ravel(value.tolist()).tolist()
        return (value,) if isinstance(value, int | float) else value

    @field_validator("resize", "crop", mode="before")
    @classmethod
    def _size(cls, value: object) -> object:
        sides = re.findall(r"[^\s,xX×]+", value) if isinstance(value, str) else value
        return sides[0] if isinstance(sides, list | tuple) and len(sides) == 1 else sides

    @model_validator(mode="after")
    def _one_scale(self) -> Self:
        if self.preset in ("imagenet", "unit") and max(self.mean or (0,)) > 1:
            raise ValueError(f"'{self.preset}' scales pixels to 0..1, but the mean is above 1: use the preset 'raw'")
        return self

    @model_validator(mode="after")
    def _one_framing(self) -> Self:
        if self.letterbox and self.crop:
            raise ValueError("letterbox keeps the whole image, and crop cuts it: give one, and the size as resize")
        return self


def states_scale(preprocess: Preprocess) -> bool:
    """Whether the user has said what range the model's pixels have."""
    return bool(preprocess.preset or preprocess.mean or preprocess.std)


def changes_values(preprocess: Preprocess) -> bool:
    return preprocess.preset in ("imagenet", "unit") or bool(preprocess.mean or preprocess.std)


def normalize(pixels: Array, channel_axis: int, preprocess: Preprocess) -> Array:
    """Pixels in 0..255 as the float32 values that the model takes."""
    imagenet = preprocess.preset == "imagenet"
    step = -1 if preprocess.bgr else 1
    mean = preprocess.mean or (IMAGENET_MEAN[::step] if imagenet else (0.0,))
    std = preprocess.std or (IMAGENET_STD[::step] if imagenet else (1.0,))
    channels = pixels.shape[channel_axis]
    if not {len(mean), len(std)} <= {1, channels}:
        raise DataError(
            f"the mean has {len(mean)} number(s) and the std {len(std)}, but the images have {channels} channel(s). "
            "Give --mean and --std one number, or one per channel."
        )
    raw = preprocess.preset == "raw" or (preprocess.preset is None and max(*mean, *std) > 1)
    shape = [1] * pixels.ndim
    shape[channel_axis] = -1
    values: Array = pixels.astype(np.float32)
    values /= 1 if raw else 255
    values -= np.array(mean, np.float32).reshape(shape)
    values /= np.array(std, np.float32).reshape(shape)
    return values


def layout_of(spec: InputSpec) -> Layout | None:
    """The layout of an image input, where its shape tells."""
    if spec.shape is None or len(spec.shape) < 3:
        return None
    first, middle, last = map(fixed, spec.shape[-3:])
    if (first in IMAGE_CHANNELS) != (last in IMAGE_CHANNELS):
        return "nchw" if first in IMAGE_CHANNELS else "nhwc"
    if first in IMAGE_CHANNELS and (middle == last) != (middle == first):  # tiny images: the equal pair is H and W
        return "nchw" if middle == last else "nhwc"
    named = [isinstance(dim, str) and "chan" in dim.lower() for dim in spec.shape[-3:]]
    return "nchw" if named[0] else "nhwc" if named[2] else None
