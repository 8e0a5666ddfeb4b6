"""An ONNX model as a torch module."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import onnx
import torch
from torch import Tensor, nn

from qcompiler.errors import ConfigError, DataError, ModelError, brief, suggestion
from qcompiler.interpreter.graph import Graph, Node, Reader
from qcompiler.interpreter.ops.dtypes import as_tensor
from qcompiler.interpreter.plan import Plan, Step, plan
from qcompiler.interpreter.roles import HOST_INPUTS, host_constants, trainable_constants
from qcompiler.ir.program import Names

Hook = Callable[[Tensor], Tensor]

_MAX_PLANS = 256


class Input(NamedTuple):
    """One input of one node. Node names are optional in ONNX, so a node goes by the name of any of its outputs."""

    node_output: str
    position: int


class Interpreter(nn.Module):
    """Runs an ONNX model of opset 13 or newer, with no local functions, in torch. The model is not kept or changed.

    Constants (initializers and Constant nodes, in subgraphs too) live in `constants`: weights, biases and gains as
    parameters, and the rest as buffers. Shapes, axes and bounds are plain data that stay on the CPU in their own type.
    A key is the ONNX name with '_' for other characters than letters and digits, and a number if that is taken.

    `train()` and `eval()` reach the hooks and change nothing else: BatchNormalization keeps its stored statistics.
    Integers that torch cannot compute with are held wider: 2 and 4 bits as 8, 16 bits as int32, uint32 and uint64 as
    int64. Where subgraphs reuse a name, the later tensors are called 'name#2', 'name#3' and so on.

    A parameter that a run does not reach (in the other branch of an If, or behind a comparison) gets no gradient:
    such models need `find_unused_parameters=True` under DistributedDataParallel.

    Raises one ModelError that lists every unsupported op, attribute and type.
    """

    _anchor: Tensor

    def __init__(self, model: onnx.ModelProto) -> None:
        super().__init__()
        reader = Reader(model)
        self._graph = reader.graph
        self.input_names, self.output_names = self._graph.inputs, self._graph.outputs
        self.constant_names = tuple(reader.constants)
        self.constants, self.hooks = nn.Module(), nn.ModuleDict()
        self._keys = _keys([*reader.constants, *reader.names], reserved=dir(self.hooks))
        self._producers = {name: node for node in self._graph.walk() for name in node.outputs if name}
        self._sources = {*self.input_names, *self.constant_names}
        self._top_level = self._sources | {name for node in self._graph.nodes for name in node.outputs if name}
        self._tensor_hooks: dict[str, str] = {}
        self._input_hooks: dict[Node, dict[int, str]] = {}
        self._plans: dict[tuple[frozenset[str], tuple[str, ...]], Plan] = {}
        self._store(reader.constants)

    def _store(self, constants: Mapping[str, Tensor]) -> None:
        trainable, host = trainable_constants(self._graph, constants), host_constants(self._graph, constants)
        for name, value in constants.items():
            if name in trainable:
                self.constants.register_parameter(self._keys[name], nn.Parameter(value))
            elif name in host:
                setattr(self.constants, self._keys[name], value)
            else:
                self.constants.register_buffer(self._keys[name], value)
        floats = [value for value in constants.values() if value.is_floating_point()]
        self._stored_dtype = max(floats, key=torch.numel).dtype if floats else torch.float32
        # It follows `.to(...)`, and so tells the module's device and type.
        self.register_buffer("_anchor", torch.zeros((), dtype=self._stored_dtype), persistent=False)

    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        """The model's output, or a tuple if it has several. Inputs go in the model's order, or by name."""
        feeds = dict(zip(self.input_names, inputs, strict=False))
        if len(inputs) + len(named) != len(self.input_names) or {*feeds, *named} != set(self.input_names):
            raise DataError(
                f"The model takes the inputs {list(self.input_names)}, "
                f"but got {len(inputs)} by position and {list(named)} by name."
            )
        values = self.run(feeds | named, self.output_names)
        outputs = tuple(values[name] for name in self.output_names)
        return outputs[0] if len(outputs) == 1 else outputs

    def run(self, feeds: Mapping[str, Tensor], outputs: Sequence[str]) -> dict[str, Tensor]:
        """Compute `outputs` from `feeds`, running only the nodes between them and freeing what is no longer read.

        Both may name any constant, and any other tensor outside subgraphs. Results are what readers see: they have
        passed their tensor's hook. A fed inner tensor is taken to be such a result, so that spans chain exactly. A fed
        model input or constant stands for the raw value, and does pass its hook.
        """
        outputs = (outputs,) if isinstance(outputs, str) else tuple(outputs)
        steps = self._plan(frozenset(feeds), outputs)
        values = {name: _fed(name, value) for name, value in feeds.items()}
        for name in feeds:
            if name in self._sources:
                values[name] = self._hooked(name, values[name])
        self._execute(steps, values)
        results = {name: values[name] for name in outputs}
        return results if self._anchor.is_cpu else {name: self._moved(value) for name, value in results.items()}

    def constant(self, name: str) -> Tensor:
        """The parameter, buffer or plain tensor that holds an ONNX constant, before any hook."""
        value = getattr(self.constants, self._keys.get(name, ""), None)
        if not isinstance(value, Tensor):
            raise ConfigError(f"The model has no constant {name!r}.{suggestion(name, self.constant_names)}")
        return value

    def onnx_name(self, tensor: Tensor) -> str:
        """The ONNX name of one of this module's constants: the inverse of `constant`."""
        for name in self.constant_names:
            if self.constant(name) is tensor:
                return name
        raise ConfigError("This tensor is none of the module's constants. Pass the parameter itself, not a copy.")

    def attach(self, place: str | Input, hook: Hook) -> None:
        """Pass a value through `hook`, in place of any hook that was there.

        At a tensor's name, all its readers and the model's outputs see the result; a constant's hook runs once in a
        run. At an `Input`, only that input does, after the tensor's own hook. Both reach into subgraphs. A hook that is
        a module joins `hooks`, under a key that depends only on the place, and is trained, saved, moved and copied
        with this one. A hook must not change its argument in place.
        """
        key = self._hook_key(place)
        self.hooks[key] = hook if isinstance(hook, nn.Module) else _FunctionHook(hook)
        if isinstance(place, str):
            self._tensor_hooks[place] = key
        else:
            self._input_hooks.setdefault(self._producers[place[0]], {})[place[1]] = key

    def hook(self, place: str | Input) -> nn.Module | None:
        """The hook at a place, if there is one."""
        key = self._hook_key(place)
        return self.hooks[key] if key in self.hooks else None  # noqa: SIM401 - a ModuleDict has no `get`

    def remove_hook(self, place: str | Input) -> None:
        """Undo `attach`. A place with no hook is left as it is."""
        if self.hook(place) is None:
            return
        del self.hooks[self._hook_key(place)]
        if isinstance(place, str):
            del self._tensor_hooks[place]
        else:
            del self._input_hooks[self._producers[place[0]]][place[1]]

    def _hook_key(self, place: str | Input) -> str:
        if isinstance(place, str):
            if place not in self._keys:
                raise ConfigError(f"The model has no tensor {place!r}.{suggestion(place, self._keys)}")
            return self._keys[place]
        name, position = place
        if name not in self._producers:
            raise ConfigError(f"No node makes the tensor {name!r}.{suggestion(name, self._producers)}")
        node = self._producers[name]
        if not (0 <= position < len(node.inputs) and node.inputs[position]):
            raise ConfigError(f"The {node.kind} that makes {name!r} has no input {position}: it reads {node.inputs}.")
        return f"{self._keys[next(filter(None, node.outputs))]}:{position}"

    def _plan(self, given: frozenset[str], outputs: tuple[str, ...]) -> Plan:
        if (given, outputs) not in self._plans:
            for name in [*given, *outputs]:
                if name in self._keys and name not in self._top_level:
                    raise ConfigError(f"The tensor {name!r} is inside a subgraph. Attach a hook to see or change it.")
                if name not in self._top_level:
                    raise ConfigError(f"The model has no tensor {name!r}.{suggestion(name, self._top_level)}")
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            self._plans[given, outputs] = plan(self._graph, given, outputs, set(self.constant_names))
        return self._plans[given, outputs]

    def _execute(self, steps: Plan, values: dict[str, Any]) -> None:
        converted = not self._anchor.is_cpu or self._anchor.dtype is not self._stored_dtype
        for step in steps.steps:
            self._load(step.loads, values)
            self._step(step, values, converted)
            for name in step.frees:
                del values[name]
        self._load(steps.loads, values)

    def _load(self, names: Iterable[str], values: dict[str, Any]) -> None:
        for name in names:
            values[name] = self._hooked(name, getattr(self.constants, self._keys[name]))

    def _hooked(self, name: str, value: Any) -> Any:
        return self._apply_hook(self._tensor_hooks[name], value) if name in self._tensor_hooks else value

    def _apply_hook(self, key: str, value: Any) -> Any:
        return self.hooks[key](value if self._anchor.is_cpu else self._moved(value))

    def _step(self, step: Step, values: dict[str, Any], converted: bool) -> None:
        node, attributes = step.node, step.node.attributes
        arguments = [values[name] if name else None for name in node.inputs]
        if node in self._input_hooks:
            for position, key in self._input_hooks[node].items():
                arguments[position] = self._apply_hook(key, arguments[position])
        if converted:
            self._align(node, arguments)
        if node.subgraphs:
            outer = {name: values[name] for name in node.reads}
            bodies = {key: partial(self._body, node.subgraphs[key], sub, outer) for key, sub in step.subplans.items()}
            attributes = attributes | bodies
        try:
            results = node.op.function(*arguments, **attributes)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, LookupError, TypeError) as error:
            raise ModelError(_failure(node, arguments, error)) from error
        results = results if isinstance(results, tuple) else (results,)
        if any(step.writes[len(results) :]):
            raise ModelError(f"{node.kind} gave {len(results)} outputs, but its node has {list(node.outputs)}.")
        for name, value in zip(step.writes, results, strict=False):
            if name:
                values[name] = self._hooked(name, value)

    def _body(self, graph: Graph, steps: Plan, outer: dict[str, Any], *inputs: Any) -> list[Any]:
        values = outer | {name: self._hooked(name, value) for name, value in zip(graph.inputs, inputs, strict=True)}
        self._execute(steps, values)
        return [values[name] for name in graph.outputs]

    def _align(self, node: Node, arguments: list[Any]) -> None:
        """After `.to(...)`: tensors made from shapes, or cast by the graph, follow the operands that they meet."""
        host = HOST_INPUTS.get(node.kind, ())
        tensors = {i: value for i, value in enumerate(arguments) if isinstance(value, Tensor) and i not in host}
        if not all(value.is_cpu for value in arguments if isinstance(value, Tensor)):
            tensors = {index: self._moved(value) for index, value in tensors.items()}
        floats = {index: value for index, value in tensors.items() if value.is_floating_point() and value.ndim}
        if self._anchor.dtype is not self._stored_dtype and len({value.dtype for value in floats.values()}) > 1:
            tensors |= {index: value.to(self._anchor.dtype) for index, value in floats.items()}
        for index, value in tensors.items():
            arguments[index] = value

    def _moved(self, value: Any) -> Any:
        device = self._anchor.device
        return value.to(device, non_blocking=device.type == "cuda") if isinstance(value, Tensor) else value


class _FunctionHook(nn.Module):
    def __init__(self, function: Hook) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


def _keys(names: Iterable[str], reserved: Iterable[str]) -> dict[str, str]:
    unique = Names(reserved)
    return {name: unique.fresh(re.sub(r"\W+", "_", name).strip("_") or "tensor") for name in dict.fromkeys(names)}


def _fed(name: str, value: Any) -> Any:
    if value is None or isinstance(value, list):  # an empty optional, or a sequence
        return value and [_fed(name, item) for item in value]
    try:
        return as_tensor(value)
    except (KeyError, ValueError, TypeError) as error:
        raise DataError(f"{name!r} must be a tensor or an array of numbers, not {type(value).__name__}.") from error


def _failure(node: Node, arguments: list[Any], error: Exception) -> str:
    shown = [f"{value.dtype}{list(value.shape)}" for value in arguments if isinstance(value, Tensor)]
    return (
        f"The {node.kind} that makes {node.outputs[0]!r} failed on {', '.join(shown).replace('torch.', '')}: "
        f"{brief(error)}. Check that the inputs have the shapes, types and device that the model takes."
    )
