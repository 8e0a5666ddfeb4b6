"""Calling a user's torch module on named arrays, and leaving it as it was."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from qcompiler.data.spec import Array
from qcompiler.errors import DataError, ModelError, suggestion
from qcompiler.frontends.equivalence import Feeds

Arguments = tuple[Sequence[Any], Mapping[str, Any]]
Arrange = Callable[[Sequence[torch.Tensor]], Arguments]

ROOT = "wrapped"


class Flat(torch.nn.Module):
    """A module seen as tensors in and tensors out. `arrange` turns the tensors into the module's arguments."""

    def __init__(self, module: torch.nn.Module, arrange: Arrange) -> None:
        super().__init__()
        self.wrapped = module
        self.arrange = arrange

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(tensor for _, tensor in self.named_outputs(tensors))

    def named_outputs(self, tensors: Sequence[torch.Tensor]) -> list[tuple[str, torch.Tensor]]:
        args, kwargs = self.arrange(tensors)
        return list(named_tensors(self.wrapped(*args, **kwargs)))

    def run(self, batch: Feeds) -> list[tuple[str, Array]]:
        with torch.no_grad():
            return [(name, to_array(tensor)) for name, tensor in self.named_outputs(to_tensors(batch))]


def to_tensors(batch: Feeds) -> list[torch.Tensor]:
    """Copies, since a module may write into its input."""
    return [torch.from_numpy(np.array(array, order="C")) for array in batch.values()]


def to_array(tensor: torch.Tensor) -> Array:
    tensor = tensor.detach().cpu()
    return np.array((tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy())


def named_tensors(value: Any, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in a nest of containers, named by their keys and fields; `output` where there is none."""
    if isinstance(value, torch.Tensor):
        yield name or "output", value
    elif (fields := _fields(value)) is not None:
        for key, item in fields.items():
            yield from named_tensors(item, f"{name}.{key}" if name else str(key))
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from named_tensors(item, f"{name}.{index}" if name else "")


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value._asdict() if hasattr(value, "_asdict") else None


def bind(module: torch.nn.Module, keys: Sequence[str], nones: Sequence[str] = ()) -> tuple[list[str], Arrange]:
    """Match the data's keys to the parameters of `forward`. Returns the inputs' names, and how to pass them.

    `nones` are more keys, under which the data has None. That is passed on wherever `forward` has a place for it.
    """
    parameters = inspect.signature(module.forward).parameters
    if all(key.isdigit() for key in (*keys, *nones)):
        places = sum(each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD) for each in parameters.values())
        given = itertools.takewhile({*keys, *nones}.__contains__, map(str, range(max(places, *map(int, keys)))))
        every = sorted({*keys, *given}, key=int) if nones else list(keys)
    else:
        takes_dict = len(parameters) == 1 < len(keys) and parameters.keys().isdisjoint(keys)
        every = [*keys, *(key for key in nones if key in parameters or takes_dict)]
    names, arrange = _bind(module, every)

    def with_nones(tensors: Sequence[torch.Tensor]) -> Arguments:
        known: dict[str, Any] = dict(zip(keys, tensors, strict=True))
        return arrange([known.get(key) for key in every])

    return [name for key, name in zip(every, names, strict=True) if key in keys], with_nones


def _bind(module: torch.nn.Module, keys: Sequence[str]) -> tuple[list[str], Callable[[Sequence[Any]], Arguments]]:
    parameters = inspect.signature(module.forward).parameters.values()
    kinds = {parameter.kind for parameter in parameters}
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    known = [p.name for p in named]
    positional = [p.name for p in named if p.kind != p.KEYWORD_ONLY]
    missing = [p.name for p in named if p.default is p.empty and p.name not in keys]
    strangers = [key for key in keys if key not in known]
    unnamed = all(key.isdigit() for key in keys)
    form = f"{type(module).__name__}.forward({', '.join(known)})"

    if len(strangers) < len(keys) or not (positional or inspect.Parameter.VAR_POSITIONAL in kinds):
        # Once names are in use, an unknown key may fill a required parameter, but never an optional one.
        extra = strangers[len(missing) :]
        if extra and inspect.Parameter.VAR_KEYWORD not in kinds:
            raise DataError(f"the data has '{extra[0]}', which {form} does not take.{suggestion(extra[0], known)}")
        if len(missing) > len(strangers):
            raise DataError(f"the data has no '{missing[-1]}', which {form} needs. It has: {', '.join(keys)}.")
        filled = dict(zip(strangers, missing, strict=False))
        keywords = [filled.get(key, key) for key in keys]
        leading = [p.name for p in named if p.kind == p.POSITIONAL_ONLY and p.name in keywords]

        def by_keyword(tensors: Sequence[torch.Tensor]) -> Arguments:
            given = dict(zip(keywords, tensors, strict=True))
            return [given.pop(name) for name in leading], given

        return (keywords if unnamed else list(keys)), by_keyword

    if len(missing) > len(keys):
        raise DataError(f"{form} needs {len(missing)} inputs, but the data has {len(keys)}. Give an array for each.")
    if len(keys) <= len(positional) or inspect.Parameter.VAR_POSITIONAL in kinds:
        spare = [f"input_{index}" if index else "input" for index in range(len(positional), len(keys))]
        return ([*positional, *spare][: len(keys)] if unnamed else list(keys)), lambda tensors: (tensors, {})
    if len(positional) == 1 and not unnamed:
        return list(keys), lambda tensors: ([dict(zip(keys, tensors, strict=True))], {})
    raise DataError(
        f"{form} takes {len(positional)} input(s), but the data has {len(keys)}. "
        "Leave out what the model does not take, or give labels the key 'labels'."
    )


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """The model inside `torch.compile` and data-parallel wrappers."""
    if isinstance(module, torch.jit.ScriptModule):
        raise ModelError("a TorchScript module cannot be exported. Pass the nn.Module that it was made from.")
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    inner = module._modules.get("_orig_mod")
    return module if inner is None else unwrapped(inner)


@contextlib.contextmanager
def borrowed(module: torch.nn.Module, *, as_float32: bool = True) -> Iterator[None]:
    """Swap in CPU copies of the module's tensors, then put back every attribute and the random state.

    A deep copy would be simpler, but fails on weight norm and open handles, and leaves closures on the original.
    """
    saved = [(part, dict(vars(part))) for part in module.modules()]
    copies: dict[int, torch.Tensor] = {}

    def copied(name: str, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in copies:  # tied weights stay tied
            copies[id(value)] = _cpu_copy(name, value, as_float32)
        return copies[id(value)]

    try:
        for part, attributes in saved:
            vars(part).update({name: copied(name, value) for name, value in attributes.items()})
            for table in ("_parameters", "_buffers"):
                vars(part)[table] = {name: copied(name, value) for name, value in attributes[table].items()}
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        for part, attributes in saved:
            vars(part).clear()
            vars(part).update(attributes)


def _cpu_copy(name: str, tensor: torch.Tensor, as_float32: bool) -> torch.Tensor:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise ModelError(f"the module's '{name}' has no values yet (it is lazy, or on 'meta'). Load its weights first.")
    dtype = torch.float32 if as_float32 and tensor.is_floating_point() else tensor.dtype
    copy = tensor.detach().to("cpu", dtype, copy=True)
    return torch.nn.Parameter(copy, requires_grad=False) if isinstance(tensor, torch.nn.Parameter) else copy
