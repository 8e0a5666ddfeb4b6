"""The table from an ONNX operator to its torch function, and what a function's signature says it supports."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeVar, get_args, get_origin

from qcompiler.errors import ConfigError

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Op:
    """A registered function."""

    domain: str
    op_type: str
    function: Callable[..., Any]

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        try:
            return inspect.signature(self.function).parameters
        except ValueError:  # torch's own functions have no signature, and take no attributes
            return {}

    @cached_property
    def choices(self) -> dict[str, tuple[Any, ...]]:
        """The values of each parameter that is annotated with a `Literal`."""
        module = sys.modules.get(getattr(self.function, "__module__", None) or "")
        scope = {"Literal": Literal, **(vars(module) if module else {})}
        return {name: _literals(p.annotation, scope) for name, p in self.parameters.items()}

    def objections(self, attributes: Mapping[str, Any]) -> Iterator[str]:
        """What the function cannot do with a node that has these attributes."""
        takes_any = any(p.kind is p.VAR_KEYWORD for p in self.parameters.values())
        for name, value in attributes.items():
            if name not in self.parameters and not takes_any:
                yield f"the attribute {name!r}"
            elif allowed := self.choices.get(name):
                values = value if isinstance(value, list) else [value]
                if any(item not in allowed for item in values):
                    yield f"{name}={value!r} (supported: {', '.join(map(repr, allowed))})"
        for name, parameter in self.parameters.items():
            required = parameter.kind is parameter.KEYWORD_ONLY and parameter.default is parameter.empty
            if required and name not in attributes:
                yield f"no attribute {name!r}"

    def __deepcopy__(self, memo: dict[int, Any]) -> Op:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return find_op, (self.op_type, self.domain)  # by name, since many functions are lambdas


_OPS: dict[tuple[str, str], Op] = {}


def register_op(op_type: str, domain: str = "") -> Callable[[Function], Function]:
    """Teach modules that are made from now on an ONNX operator, or replace a built-in one.

        @register_op("ScaledTanh", domain="com.example")
        def scaled_tanh(x, bias=None, *, alpha=1.0):
            return alpha * torch.tanh(x if bias is None else x + bias)

    The node's inputs are the positional arguments, with None for one that is left out. Its attributes are the
    keyword arguments: numbers, strings, tensors or lists of them, and a subgraph as a function from its inputs to
    the list of its outputs. Return a tensor, or a tuple for several outputs, and change no input in place.

    A model is refused, before it runs, if a node has an attribute that the function does not take, or a value
    outside the parameter's `Literal` annotation. A function that has the keyword `output_count` or `opset` is
    also given the node's number of outputs, or the version of its domain.
    """
    if not isinstance(op_type, str) or not op_type:
        raise ConfigError('register_op takes the name of an operator: write @register_op("MyOp", domain="my.domain")')

    def register(function: Function) -> Function:
        key = standard_domain(domain), op_type
        _OPS[key] = Op(*key, function)
        return function

    return register


def find_op(op_type: str, domain: str = "") -> Op | None:
    return _OPS.get((standard_domain(domain), op_type))


def registered_ops(domain: str = "") -> list[str]:
    """The operators of a domain that have a function. Constant is not among them: it is data."""
    return sorted(op_type for known, op_type in _OPS if known == standard_domain(domain))


def standard_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def _literals(annotation: Any, scope: dict[str, Any]) -> tuple[Any, ...]:
    if isinstance(annotation, str):
        try:
            annotation = eval(annotation, scope)  # a postponed annotation, resolved as `typing` does
        except (NameError, AttributeError, SyntaxError, TypeError):
            return ()
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return tuple(value for part in get_args(annotation) for value in _literals(part, scope))
