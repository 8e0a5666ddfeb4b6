"""The options of work that takes gradients. Reading them imports no torch."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from qcompiler.documents import Document, Word, word

_UNITS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}


def _seconds(given: Any) -> Any:
    found = re.fullmatch(r"\s*(\d*\.?\d+)\s*([a-z]*)\s*", given.lower()) if isinstance(given, str) else None
    return float(found[1]) * _UNITS[found[2]] if found and found[2] in _UNITS else given


def _augmentation(given: Any) -> tuple[str, ...] | None:
    words = given if isinstance(given, list | tuple) else str(given or "none").split(",")
    kinds = {word(str(each)) for each in words}
    if given is None or kinds == {"auto"}:
        return None
    if not (kinds <= {"flip", "shift"} or kinds == {"none"}):
        raise ValueError("should be auto, none, flip, shift or flip,shift")
    return tuple(sorted(kinds - {"none"}))


Seconds = Annotated[float, BeforeValidator(_seconds), Field(gt=0)]
Augment = Annotated[tuple[str, ...] | None, PlainValidator(_augmentation)]  # None: whatever suits the data


class Refinement(Document):
    """How `effort = "max"` refines a model by gradient descent."""

    rounding: Annotated[Literal["soft", "straight", "fixed"], Word] = "straight"
    max_steps: int = Field(default=1, ge=1, le=2**16)
    scope: Annotated[Literal["network", "blocks"], Word] = "network"
    weighting: Annotated[Literal["channel", "layer", "sample", "outputs"], Word] = "channel"
    scales: bool = True
    activations: Annotated[Literal["quantized", "gradual", "drop"], Word] = "quantized"
    epochs: float | None = Field(default=None, gt=0)
    batch_size: int | None = Field(default=None, ge=1)
    learning_rate: float = Field(default=1.0, gt=0)
    augment: Augment = None
    validation: float | None = Field(default=None, gt=0, lt=1)
    checkpoint: Path | None = None
    data: Any = None
    loss: Callable[..., Any] | None = None
    optimizers: Callable[..., Any] | None = None
    callback: Callable[..., object] | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.scope == "blocks" and self.weighting == "outputs":
            raise ValueError('weighting = "outputs" needs scope = "network": a block does not reach them')
        if self.rounding == "fixed" and self.max_steps != 1:
            raise ValueError('max_steps has no effect with rounding = "fixed"')
        return self

    @property
    def is_default(self) -> bool:
        return self.data is None and vars(self) == vars(Refinement())

    def given(self) -> dict[str, Any]:
        """The options that were set."""
        return {key: getattr(self, key) for key in self.model_fields_set}

    def within(self, folder: Path) -> Self:
        """With its paths taken as relative to `folder`."""
        paths = {key: each for key in ("checkpoint", "data") if isinstance(each := getattr(self, key), str | Path)}
        return self.model_copy(update={key: folder / Path(path).expanduser() for key, path in paths.items()})


class FinetuneOptions(Document):
    """How `finetune` trains."""

    time_limit: Seconds | None = None
    epochs: float | None = Field(default=None, gt=0)
    batch_size: int = Field(default=32, ge=1)
    learning_rate: float = Field(default=1.0, gt=0)
    validation: float | None = Field(default=None, gt=0, lt=1)
    augment: Augment = None
    weight_training: str = "lsq"
    activation_training: str = "lsq"
    seed: int = Field(default=0, ge=0, lt=2**32)
