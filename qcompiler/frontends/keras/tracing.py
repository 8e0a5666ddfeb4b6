"""Running a Keras model on traced tensors, so that each call leaves ONNX nodes behind.

A call is converted by its rule. A layer with no rule is entered, and the calls that it makes are converted. What
cannot be followed that way is exported by torch and spliced in.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import keras

from qcompiler.errors import ModelError
from qcompiler.frontends.keras import convolution, elementwise, linear, recurrent, reductions, shapes  # noqa: F401
from qcompiler.frontends.keras.graph import Graph, Traced, Unsupported
from qcompiler.frontends.keras.interception import has_traced, intercepted, mask_of, symbolic_backend
from qcompiler.frontends.keras.rules import builtin_class, rule_for


@dataclass(frozen=True)
class Call:
    """A finished call of a layer, or of an operation that is a node of a functional model."""

    op: Any
    scope: str
    outputs: list[Any]


class Tracer:
    def __init__(self) -> None:
        self.graph = Graph()
        self.calls: list[Call] = []
        self._running: list[Any] = []
        self._labels: dict[str, str] = {}
        self._histories: dict[int, tuple[Any, list[Any], list[Any]]] = {}

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        try:
            with intercepted(self._handle), symbolic_backend({"reshape": self._reshape}):
                yield
        finally:
            # Keras notes each symbolic call on the layer, which would change the user's model and what it saves.
            for op, inbound, outbound in self._histories.values():
                op._inbound_nodes[:], op._outbound_nodes[:] = inbound, outbound

    def labels(self) -> dict[str, str]:
        """The name for each scope's nodes: without the enclosing models' names, where that is unambiguous."""
        uses = Counter(self._labels.values())
        return {scope: label for scope, label in self._labels.items() if uses[label] == 1}

    def apply(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        named = isinstance(op, keras.Layer) or bool(op._inbound_nodes)
        if not named:
            return self._convert(op, args, kwargs)
        with self._inside(op):
            outputs = self._convert(op, args, kwargs)
            self.calls.append(Call(op, self.graph.scope, keras.tree.flatten(outputs)))
        return outputs

    def _handle(self, op: Any, proceed: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not has_traced(args, kwargs):
            return proceed(*args, **kwargs)
        if isinstance(op, keras.Layer):
            self._histories.setdefault(id(op), (op, list(op._inbound_nodes), list(op._outbound_nodes)))
        return self.apply(op, args, kwargs)

    def _reshape(self, x: Traced, newshape: Any) -> Traced:
        """`keras.ops.reshape` refuses the None that `keras.ops.shape` gives for the batch size."""
        return shapes.reshape(self.graph, x, newshape)

    @contextlib.contextmanager
    def _inside(self, op: Any) -> Iterator[None]:
        outer, modules = self.graph.scope, self.graph.modules
        if self._running:
            self.graph.scope = f"{outer}.{op.name}" if outer else op.name
            self.graph.modules = (*modules, type(op).__name__)
            in_model = isinstance(self._running[-1], keras.Model) or not outer
            self._labels[self.graph.scope] = op.name if in_model else f"{self._labels[outer]}.{op.name}"
        self._running.append(op)
        try:
            yield
        finally:
            self._running.pop()
            self.graph.scope, self.graph.modules = outer, modules

    def _convert(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        _refuse_unconvertible(op)
        tensors = [leaf for leaf in keras.tree.flatten((args, kwargs)) if isinstance(leaf, Traced)]
        masks, finished = [mask_of(tensor) for tensor in tensors], len(self.calls)
        try:
            if rule := rule_for(op):
                return rule(self.graph, op, *args, **kwargs)
            if _can_be_entered(op, tensors):
                return op.call(*args, **kwargs)
            raise Unsupported
        except ModelError:
            raise
        except Exception:  # a user's code fails in any way it likes on a tensor that has no values
            del self.calls[finished:]
            for tensor, mask in zip(tensors, masks, strict=True):
                tensor._keras_mask = mask
        return self._splice(op, args, kwargs)

    def _splice(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        what = describe(self._running[-1], self.graph.scope)
        if keras.backend.backend() != "torch":
            raise ModelError(f"{what} can be converted only on Keras's torch backend. Set KERAS_BACKEND=torch.")
        from qcompiler.frontends import dynamo
        from qcompiler.frontends.keras.splice import splice

        try:
            return splice(self.graph, self.apply, op, args, kwargs)
        except ModelError:
            raise
        except Exception as error:
            raise ModelError(
                f"{what} cannot be converted: {dynamo.reason(error)}. "
                "Write its call with keras.ops, with no randomness and no branch on a tensor's values."
            ) from error


def describe(op: Any, scope: str) -> str:
    return f"layer '{scope}' ({type(op).__name__})" if scope else f"the call of model '{op.name}'"


def _can_be_entered(op: Any, tensors: list[Traced]) -> bool:
    if not isinstance(op, keras.Layer):
        return False
    # An unknown size is None, which a user's `table[:length]` would take, silently, to mean everything.
    return bool(builtin_class(op)) or not any(None in tensor.shape[1:] for tensor in tensors)


def _refuse_unconvertible(op: Any) -> None:
    if getattr(op, "quantization_mode", None):
        raise ModelError(f"layer '{op.name}' is already quantized by Keras. Convert the float model.")
    if getattr(op, "stateful", False) is True:
        raise ModelError(
            f"layer '{op.name}' is stateful, and an ONNX model keeps nothing between runs. "
            "Pass the state in and out with initial_state and return_state."
        )
