"""What verification asks of a runtime other than ONNX Runtime."""

from __future__ import annotations

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from qcompiler.ir.model import Array


@dataclass(frozen=True)
class Placement:
    """What a runtime made of a model. None is for what does not apply to it. Ops are counted by its own names."""

    float_ops: dict[str, int] = field(default_factory=dict)  # that compute in float
    cpu_ops: dict[str, int] | None = None  # that an accelerator leaves to the CPU
    partitions: int | None = None  # the pieces that run on the accelerator
    arena_bytes: int | None = None  # the working memory that a microcontroller must set aside


class Adapter(ABC):
    """A result, loaded on a runtime. It runs like a `Session`, so it can be judged and timed like one.

    A subclass imports its package only when it is made, and turns the runtime's errors into `ModelError`. One that
    loads ONNX is made as `Adapter(model, chip)`, where `chip` is None unless the user named one.
    """

    extra: ClassVar[str]  # the key in `extras` of the package that it needs
    title: ClassVar[str]  # the runtime, as a summary names it
    timed: ClassVar[bool] = False  # its latency here says something about the device: not so on a simulator
    most_samples: int | None = None  # that are worth a simulator's time

    name: str  # `title`, with the version and the chip
    outputs: list[str]

    @abstractmethod
    def run(self, feeds: Mapping[str, Array]) -> list[Array]:
        """The outputs for one sample, both in the ONNX model's layouts and types."""

    @abstractmethod
    def placement(self, feeds: Mapping[str, Array]) -> Placement:
        """`feeds` are one sample, for a runtime that only tells after a run."""


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Runtimes print their progress, whatever the log level, and that would spoil a command's output."""
    with contextlib.ExitStack() as stack, Path(os.devnull).open("wb") as sink:
        for descriptor in (1, 2):
            with contextlib.suppress(OSError):  # it is closed
                stack.callback(os.close, kept := os.dup(descriptor))
                stack.callback(os.dup2, kept, descriptor)
                os.dup2(sink.fileno(), descriptor)
        yield
