"""The table from an ONNX op to its writer, and what a writer is given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from qcompiler.exporters.litert.builder import Builder, View
from qcompiler.exporters.litert.graph import Shape, Unwritable
from qcompiler.ir.model import Array
from qcompiler.ir.program import Node


@dataclass(frozen=True)
class Site:
    """A node, with a view of each input that it is given. Indexing gives those."""

    node: Node
    inputs: Sequence[View | None]

    def __getitem__(self, index: int) -> View:
        if (view := self.given(index)) is None:
            raise Unwritable(f"its input {index} is empty or missing. Export the model again")
        return view

    def given(self, index: int) -> View | None:
        return self.inputs[index] if index < len(self.inputs) else None

    @property
    def operands(self) -> list[View]:
        return [view for view in self.inputs if view is not None]

    @property
    def shape(self) -> Shape:
        """Of the first output."""
        return tuple(self.node.outputs[0].shape)

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.node.attrs.get(name, default)

    def fixed(self, index: int, what: str) -> Array | None:
        """The values of an optional input that LiteRT needs to know beforehand."""
        if (view := self.given(index)) is None:
            return None
        if not view.is_constant:
            raise Unwritable(f"its {what} must be constant, not computed from the input. Export it with a fixed one")
        return view.tensor.values.transpose([view.place(axis) for axis in range(view.rank)])

    def axes(self, index: int) -> list[int]:
        """Those that an input gives, or an attribute did in older opsets."""
        found = self.fixed(index, "list of axes")
        axes = self.attribute("axes") if found is None else found.tolist()
        return [axis % self[0].rank for axis in axes] if isinstance(axes, list) else []


Writer = Callable[[Builder, Site], View | Sequence[View]]
_W = TypeVar("_W", bound=Writer)

WRITERS: dict[str, Writer] = {}


def writes(*ops: str) -> Callable[[_W], _W]:
    def register(writer: _W) -> _W:
        WRITERS.update(dict.fromkeys(ops, writer))
        return writer

    return register
