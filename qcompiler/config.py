"""The options of a compile: from keywords, a config file, or both."""

from __future__ import annotations

import itertools
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import onnx
from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from qcompiler import documents
from qcompiler.budget import ROLES, Budget, Sensitivity, Shapes
from qcompiler.data import Preprocess
from qcompiler.documents import Document, Many, MethodTable, Word, word
from qcompiler.errors import ConfigError, suggestion, users_code
from qcompiler.files import PathLike
from qcompiler.ir.model import Array
from qcompiler.ir.plan import Bits, Choice, Search
from qcompiler.targets.schema import Name, OpType, Target
from qcompiler.training_options import Refinement, Seconds

FORMAT_VERSION = 1
SEARCHES = ("minmax", "percentile", "mse", "mae", "lp", "kl", "hessian")
_OPERATORS = {"and": "all_of", "or": "any_of", "not": "none_of"}

Io = Literal["float", "int8", "uint8"]  # the type of a .tflite file's inputs and outputs
# (the node, its constant inputs by name, to change or add to) → the nodes that take its place, or None to keep it
Replace = Callable[[onnx.NodeProto, dict[str, Any]], onnx.NodeProto | Sequence[onnx.NodeProto] | None]


def _bits(given: Any) -> Bits:
    if isinstance(given, list | tuple) and len(given) == 1:
        given = given[0]
    if word(given) == "float":
        return "float"
    found = re.fullmatch(r"(\d+)(?:\.0*)?[ _]*(?:bits?)?", word(str(given)))
    if found is None or not 2 <= int(found[1]) <= 16:
        raise ValueError('should be one width from 2 to 16, or "float"')
    return int(found[1])


def _widths(given: Any) -> Bits | tuple[int, ...]:
    """One width, or candidates: a list, `2,4,8`, or a range such as `2-8`."""
    if isinstance(given, str) and (ends := re.fullmatch(r"\s*(\d\d?)\s*(?:-|\.\.)\s*(\d\d?)\s*", given)):
        given = range(min(map(int, ends.groups())), max(map(int, ends.groups())) + 1)
    items = given.strip("()[] ").split(",") if isinstance(given, str) else given
    try:
        found = set(map(_bits, items)) if isinstance(items, list | tuple | set | frozenset | range) else {_bits(items)}
    except ValueError:
        found = set()
    if len(found) == 1:
        return found.pop()
    if not found or "float" in found:
        raise ValueError('should be a width from 2 to 16, several such as 2,4,8, or "float" alone')
    return tuple(sorted(map(int, found)))


def _search_method(given: Any) -> Any:
    if callable(given):
        return given
    if (name := word(str(given)).replace("_", "")) not in SEARCHES:
        raise ValueError(f"should be one of {', '.join(SEARCHES)}, or a function.{suggestion(name, SEARCHES)}")
    return name


def _target(given: Any) -> Any:
    if not isinstance(given, str | os.PathLike | Target) or given == "":
        raise ValueError("should be a target's name or a file")
    return given


def _tokenizer(given: Any) -> Any:
    if isinstance(given, str | os.PathLike) and given != "":
        return Path(given)
    if given is not None and not hasattr(getattr(given, "backend_tokenizer", given), "to_str"):
        raise ValueError("should be a tokenizer.json, its folder, or a tokenizer of `tokenizers` or `transformers`")
    return given


def _device(given: Any) -> str:
    if not re.fullmatch(r"cpu|(?:cuda|gpu)(?::\d+)?", name := word(str(given))):
        raise ValueError("should be cpu, cuda or cuda:N")
    return str(name)


def _pairs(given: Any) -> Any:
    """A table from outputs to inputs, or items such as `h_out=h`."""
    if not isinstance(given, str | list | tuple):
        return given
    pairs = [str(item).partition("=")[::2] for item in ([given] if isinstance(given, str) else given)]
    if not all(map(all, pairs)) or len(dict(pairs)) < len(set(pairs)):
        raise ValueError("should be OUTPUT=INPUT, once for each output that is fed back")
    return {output.strip(): name.strip() for output, name in pairs}


def _without_unit(*units: str) -> BeforeValidator:
    pattern = re.compile(rf"\s*({'|'.join(units)})\s*$", re.IGNORECASE)
    return BeforeValidator(lambda given: pattern.sub("", given) if isinstance(given, str) else given)


Width = Annotated[Bits, PlainValidator(_bits)]
Widths = Annotated[Bits | tuple[int, ...], PlainValidator(_widths)]
Method = Annotated[Literal["uniform", "symmetric", "power_of_two", "symmetric_codebook", "power_of_two_codebook"], Word]


@dataclass(frozen=True)
class _UserCost:
    """A user's search function, which cannot change what it is shown, and whose faults are named."""

    function: Callable[..., Any]

    def __call__(self, *arrays: Array) -> float:
        advice = "It must take (values, quantized, counts) and return one number."
        with users_code("the range search function failed", advice):
            cost = float(self.function(*(np.broadcast_to(array, array.shape) for array in arrays)))
        return math.inf if math.isnan(cost) else cost


class RangeSearch(MethodTable):
    """How a quantizer's range is chosen. A method alone stands for the table."""

    _READ_BY: ClassVar = {"p": "lp", "percentile": "percentile"}

    method: Annotated[Any, PlainValidator(_search_method)] = "mse"
    p: float = Field(default=3.0, gt=0)
    percentile: Annotated[float, _without_unit("%")] = Field(default=99.99, gt=50, le=100)
    z_threshold: float | None = Field(default=None, gt=0)

    def search(self) -> Search:
        method = _UserCost(self.method) if callable(self.method) else self.method
        return Search(method, self.p, self.percentile, self.z_threshold)


class Select(Document):
    """Nodes that meet every condition given; within a list, any item will do. Combine with `&`, `|` and `~`."""

    op: Many[OpType] = ()
    name: Many[str] = ()
    glob: Many[str] = ()
    regex: Many[re.Pattern[str]] = ()
    scope: Many[str] = ()
    all_of: Many[Select] = ()
    any_of: Many[Select] = ()
    none_of: Many[Select] = ()

    @model_validator(mode="before")
    @classmethod
    def _shorthands(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return {"name": given} if isinstance(given, str) else given
        table = {_OPERATORS.get(key, key): item for key, item in documents.spell_keys(given).items()}
        if len(table) < len(given):
            raise ValueError("and, or and not are other names for all_of, any_of and none_of: give one of the two")
        if empty := [key for key, item in table.items() if item in ([], "")]:  # no condition, and so every node
            raise ValueError(f"'{empty[0]}' is empty")
        return table

    @model_validator(mode="after")
    def _not_empty(self) -> Self:
        if not any(getattr(self, key) for key in Select.model_fields):
            raise ValueError(f"selects nothing: give one of {', '.join(Select.model_fields)}")
        return self

    def __bool__(self) -> bool:
        raise ConfigError("Python's and, or and not cannot combine selections. Use &, | and ~.")

    def __and__(self, other: Select) -> Select:
        return Select(all_of=(self, other))

    def __or__(self, other: Select) -> Select:
        return Select(any_of=(self, other))

    def __invert__(self) -> Select:
        return Select(none_of=(self,))


class _Settings(Document):
    weight_method: Method | None = None
    activation_method: Method | None = None
    weight_search: RangeSearch | None = None
    activation_search: RangeSearch | None = None

    def _refuse_idle(self) -> None:
        for key in ("weight_method", "weight_search", "activation_method", "activation_search", "activation_range"):
            bits = f"{key.partition('_')[0]}_bits"
            if getattr(self, bits) == "float" and getattr(self, key, None) is not None:
                raise ValueError(f'{key} has no effect with {bits} = "float"')

    def _choice(self, **more: Any) -> Choice:
        searches = (self.weight_search, self.activation_search)
        weights, activations = (None if search is None else search.search() for search in searches)
        methods = {"weight_method": self.weight_method, "activation_method": self.activation_method}
        return Choice(weight_search=weights, activation_search=activations, **{**methods, **more})


class Rule(_Settings):
    """Settings for the nodes that `select` finds. Where rules overlap, the later wins."""

    select: Select
    weight_bits: Width | None = None
    activation_bits: Width | None = None
    activation_range: tuple[float, float] | None = None
    dynamic: bool | None = None
    quantize: bool = True
    replace: Replace | None = None

    @model_validator(mode="before")
    @classmethod
    def _selects_in_place(cls, given: Any) -> Any:
        if isinstance(given, Mapping) and (keys := [key for key in given if word(key) in Select.model_fields]):
            raise ValueError(f"'{keys[0]}' goes inside 'select', as in select = {{ {keys[0]} = ... }}")
        return given

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.choice() == Choice() and self.replace is None:
            raise ValueError("the rule sets nothing: give bits, a method, a search, a range, or quantize = false")
        if self.activation_range and not self.activation_range[0] < self.activation_range[1]:
            raise ValueError("activation_range is [low, high], with low under high")
        if self.activation_range and self.activation_search:
            raise ValueError("give activation_range or activation_search, not both")
        own = [key for key in Rule.model_fields if key.startswith(("weight", "activation", "dynamic"))]
        if not self.quantize and (idle := [key for key in own if getattr(self, key) not in (None, "float")]):
            raise ValueError(f"{idle[0]} has no effect with quantize = false")
        self._refuse_idle()
        return self

    def choice(self) -> Choice:
        if not self.quantize:
            return Choice(weight_bits="float", activation_bits="float")
        own = ("weight_bits", "activation_bits", "activation_range", "dynamic")
        return self._choice(**{key: getattr(self, key) for key in own})


class Config(_Settings):
    """Every option of `quantize`. It is frozen, and rejects unknown keys."""

    format_version: int = Field(default=FORMAT_VERSION, ge=1, le=FORMAT_VERSION)
    target: Annotated[Any, PlainValidator(_target)] = "ort-cpu"
    weight_bits: Widths | None = None
    activation_bits: Widths | None = None
    block_size: int | None = Field(default=None, ge=2)
    budget: Budget | None = None
    sensitivity: Sensitivity = Sensitivity()
    widths: dict[str, Width] | None = None
    float_nodes: tuple[str, ...] | None = None
    shape: Shapes = Field(default_factory=dict)
    state: Annotated[dict[str, str], BeforeValidator(_pairs)] = Field(default_factory=dict)
    tokenizer: Annotated[Any, PlainValidator(_tokenizer)] = None
    cache: Path | None = None
    min_sqnr: Annotated[float, _without_unit("db")] | None = None
    max_drop: Annotated[float, _without_unit("%", "points?"), Field(ge=0)] | None = None
    metric: Callable[..., float] | None = None
    effort: Annotated[Literal["fast", "standard", "max"], Word] = "standard"
    refinement: Refinement = Refinement()
    time_limit: Seconds | None = None
    device: Annotated[str, PlainValidator(_device)] = "cpu"
    io: Annotated[Io, Word] | None = None
    chip: str | None = None
    shard: bool = True
    seed: int = Field(default=0, ge=0, lt=2**32)
    preprocess: Preprocess | None = None
    rules: Many[Rule] = ()
    passes: dict[Name, bool] = Field(default_factory=dict)
    debug: bool = False
    dump: Path | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.rules:  # which may turn quantizing on again for some nodes
            self._refuse_idle()
        if self.weight_bits == self.activation_bits == "float" and not self.rules:
            raise ValueError("with float weights and float activations there is nothing to quantize: use `convert`")
        if self.metric is not None and self.max_drop is None:
            raise ValueError("a metric needs max_drop: how far it may fall, in its own units")
        listed = [key for key in ("weight_bits", "activation_bits") if isinstance(getattr(self, key), tuple)]
        if listed and not self.searches:
            other = " other than latency=float" * self.races_float
            raise ValueError(f"to choose among several {listed[0]}, give a budget{other}, min_sqnr or max_drop")
        if self.sensitivity != Sensitivity() and not self.searches:
            raise ValueError("sensitivity steers the search for widths: give a budget, or several widths and a floor")
        if self.float_nodes is not None and not self.races_float:
            raise ValueError("float_nodes are what the budget latency=float chose: give that budget, or use a rule")
        return self

    def choice(self) -> Choice:
        """What holds for the nodes that no rule selects.

        Until a search has chosen, weights have the middle candidate and activations the widest. That does not depend
        on the budget's amount, so one calibration serves any.
        """
        weights, activations = (max(b) if isinstance(b, tuple) else b for b in (self.weight_bits, self.activation_bits))
        if widths := self.candidates("weight"):
            weights = max(bits for bits in widths if bits * bits <= widths[0] * widths[-1])
        return self._choice(weight_bits=weights, activation_bits=activations)

    def replaying(self, widths: Mapping[str, Bits] | None, float_nodes: tuple[str, ...] | None = None) -> Config:
        """With what the searches chose, if there were any."""
        chosen = {"widths": widths, "float_nodes": float_nodes}
        return self.model_copy(update={key: each for key, each in chosen.items() if each is not None})

    def asked(self) -> list[Choice]:
        """A choice for each width that was named, all of which the target must offer."""
        listed = (bits if isinstance(bits, tuple) else (bits,) for bits in (self.weight_bits, self.activation_bits))
        return [self._choice(weight_bits=w, activation_bits=a) for w, a in itertools.zip_longest(*listed)]

    def candidates(self, role: Literal["weight", "activation"]) -> tuple[int, ...]:
        """The widths that are searched; none where no budget bears on them.

        A budget with no candidates to choose from opens every width up to 8, for the roles that have none given.
        """
        given = {"weight": self.weight_bits, "activation": self.activation_bits}
        if self.budget is None or not self.spends:
            return own if isinstance(own := given[role], tuple) else ()
        keys = [key for key in self.budget.on_widths if role in ROLES[key]]
        if isinstance(own := given[role], tuple):
            return own if keys else ()
        idle = [key for key in keys if key != "latency" and not any(isinstance(given[r], tuple) for r in ROLES[key])]
        return tuple(range(2, 9)) if own is None and idle else ()

    @property
    def spends(self) -> bool:
        """Whether a budget is spent on widths."""
        return self.budget is not None and bool(self.budget.on_widths)

    @property
    def races_float(self) -> bool:
        """Whether the budget has latency=float, which leaves the widths alone."""
        return self.budget is not None and self.budget.on_widths != self.budget.amounts

    @property
    def searches(self) -> bool:
        """Whether widths are chosen tensor by tensor, or were and are replayed."""
        listed = isinstance(self.weight_bits, tuple) or isinstance(self.activation_bits, tuple)
        return self.spends or self.widths is not None or (listed and self.has_floor)

    @property
    def searches_for_ranges(self) -> list[RangeSearch]:
        searches = (search for each in (self, *self.rules) for search in (each.weight_search, each.activation_search))
        return [search for search in searches if search is not None]

    @property
    def searches_by_hessian(self) -> bool:
        return any(search.method == "hessian" for search in self.searches_for_ranges)

    @property
    def is_narrow(self) -> bool:
        """Whether the whole model may get fewer than 8 bits."""
        return self.searches or any(
            isinstance(bits, int) and bits < 8 for bits in (self.weight_bits, self.activation_bits)
        )

    @property
    def has_floor(self) -> bool:
        return self.min_sqnr is not None or self.max_drop is not None


def resolve(config: Config | Mapping[str, Any] | PathLike | None, options: Mapping[str, Any]) -> Config:
    """The `config`, with those `options` over it that are not None."""
    if isinstance(config, str | os.PathLike):
        config = _from_file(Path(config))
    elif not isinstance(config, Config):
        config = documents.validate(Config, {} if config is None else config, "config")
    merged = {key: getattr(config, key) for key in config.model_fields_set}
    given = {key: item for key, item in options.items() if item is not None}
    if isinstance(given.get("preprocess"), Mapping) and config.preprocess is not None:
        given["preprocess"] = {**config.preprocess.model_dump(exclude_unset=True), **given["preprocess"]}
    if isinstance(given.get("refinement"), Mapping):
        given["refinement"] = {**config.refinement.given(), **documents.spell_keys(given["refinement"])}
    if isinstance(given.get("passes"), Mapping):
        given["passes"] = {**config.passes, **{word(key): on for key, on in given["passes"].items()}}
    return documents.validate(Config, {**merged, **given}, "options")


def _from_file(path: Path) -> Config:
    table, where = documents.read(path, "config"), f"config '{path}'"
    version = next((str(item) for key, item in table.items() if word(key) == "format_version"), "")
    if version.isdecimal() and int(version) > FORMAT_VERSION:
        raise ConfigError(f"{where} has format_version {version}; this qcompiler reads {FORMAT_VERSION}. Upgrade it.")
    config = documents.validate(Config, table, where)
    # Paths in a file are relative to it.
    config = config.model_copy(update={"refinement": config.refinement.within(path.parent)})
    target = config.target if Path(config.target).suffix else None
    paths = {"dump": config.dump, "cache": config.cache, "target": target, "tokenizer": config.tokenizer}
    return config.model_copy(update={key: path.parent / Path(p).expanduser() for key, p in paths.items() if p})
