"""Reading the TOML and JSON files that users write, and validating them with messages that name the key."""

from __future__ import annotations

import codecs
import json
import re
import tomllib
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from qcompiler.errors import ConfigError, brief, suggestion

M = TypeVar("M", bound=BaseModel)
T = TypeVar("T")

_LARGEST = 16 << 20
_MARKS = ((codecs.BOM_UTF8, "utf-8-sig"), (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16"))


def word(text: Any) -> Any:
    """A key or keyword, however it was typed: `Weight-Bits` is `weight_bits`."""
    return "_".join(text.lower().replace("-", "_").split()) if isinstance(text, str) else text


def _listed(item: Any) -> Any:
    return item if isinstance(item, list | tuple | set | frozenset) else [item]


Word = BeforeValidator(word)
Many = Annotated[tuple[T, ...], BeforeValidator(_listed)]  # one item stands for a list of one


class Document(BaseModel):
    """A frozen table that rejects unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    if not typing.TYPE_CHECKING:  # type checkers keep the signature that the fields give

        def __init__(self, /, **fields):
            try:
                super().__init__(**fields)
            except ValidationError as error:
                raise _explained(type(self), error, type(self).__name__) from None

        __init__.__pydantic_base_init__ = True  # nested tables are not built through it, so errors keep their path

    @model_validator(mode="before")
    @classmethod
    def _spell_keys(cls, table: Any) -> Any:
        if not isinstance(table, Mapping):
            return table
        for key, item in (spelled := spell_keys(table)).items():
            if isinstance(item, bool) and key in cls.model_fields:  # pydantic would take it for 1 or 0
                types = set(_types_in(cls.model_fields[key].annotation))
                if bool not in types and types & {int, float}:
                    raise ValueError(f"'{key}' takes a number, not {str(item).lower()}")
        return spelled


class MethodTable(Document):
    """A `method` and its parameters. A method alone stands for the table, and a parameter implies its method."""

    _READ_BY: ClassVar[Mapping[str, str]]  # the method, for each parameter that only one reads

    @model_validator(mode="before")
    @classmethod
    def _method_alone(cls, given: Any) -> Any:
        if isinstance(given, str) or callable(given):
            return {"method": given}
        if not isinstance(given, Mapping):
            return given
        implied = [{"method": cls._READ_BY[key]} for key in map(word, given) if key in cls._READ_BY]
        return {**next(iter(implied), {}), **spell_keys(given)}

    @model_validator(mode="after")
    def _parameters_are_read(self) -> Self:
        for key, method in self._READ_BY.items():
            if getattr(self, key) != type(self).model_fields[key].default and getattr(self, "method", None) != method:
                raise ValueError(f'{key} goes with method = "{method}" only')
        return self


def spell_keys(table: Mapping[Any, Any]) -> dict[Any, Any]:
    spelled = {word(key): item for key, item in table.items()}
    if len(spelled) < len(table):
        twice = next(key for key in spelled if sum(word(other) == key for other in table) > 1)
        raise ValueError(f"'{twice}' is given twice, in different spellings")
    return spelled


def read(path: Path, what: str) -> dict[str, Any]:
    """The table in a TOML or JSON file."""
    try:
        with path.open("rb") as file:
            raw = file.read(_LARGEST + 1)
    except OSError as error:
        raise ConfigError(f"cannot read the {what} '{path}': {error.strerror}.") from error
    if len(raw) > _LARGEST:
        raise ConfigError(f"the {what} '{path}' is over {_LARGEST >> 20} MB. Is it the right file?")
    try:
        text = raw.decode(next((codec for mark, codec in _MARKS if raw.startswith(mark)), "utf-8"))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"line {line} of the {what} '{path}' is not UTF-8 text. Save the file as UTF-8.") from error
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise ConfigError(f"the {what} '{path}' is empty. Is it the right file?")
    is_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")
    try:
        table = json.loads(text, object_pairs_hook=_no_repeats) if is_json else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        fault = f"{'JSON' if is_json else 'TOML'}: {brief(error)}.{_quoted_line(text, str(error))}"
        raise ConfigError(f"the {what} '{path}' is not valid {fault}") from error
    if not isinstance(table, dict):
        raise ConfigError(f"the {what} '{path}' must hold a table of keys and values.")
    return table


def _quoted_line(text: str, message: str) -> str:
    """The line that a parser names, with escapes that show up curly quotes and no-break spaces."""
    number = re.search(r"line (\d+)", message)
    lines = text.split("\n")[int(number[1]) - 1 :] if number else []
    return f" The line is {lines[0].strip(' ')[:80]!a}." if lines else ""


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = dict(pairs)
    if len(table) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key '{next(key for key in table if keys.count(key) > 1)}' is given twice")
    return table


def validate(model: type[M], table: object, where: str) -> M:
    """`table` as a `model`, or an error that lists what is wrong with it."""
    try:
        return model.model_validate(table)
    except ValidationError as error:
        raise _explained(model, error, where) from None


def _explained(model: type[BaseModel], error: ValidationError, where: str) -> ConfigError:
    problems = {_path(problem["loc"]): _describe(model, problem) for problem in reversed(error.errors())}
    # A list that has a wrong item is also too short, and saying so does not help.
    found = [text for key, text in problems.items() if not any(other.startswith(f"{key}[") for other in problems)]
    return ConfigError(f"{where}: {' '.join(reversed(found))}")


def _path(location: tuple[int | str, ...]) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")


def _describe(model: type[BaseModel], problem: Mapping[str, Any]) -> str:
    key = _path(problem["loc"])
    if problem["type"] == "extra_forbidden":
        known = _keys_at(model, problem["loc"][:-1])
        hint = suggestion(str(problem["loc"][-1]), known) or f" The keys are {', '.join(known)}."
        return f"unknown key '{key}'.{hint}"
    if problem["type"] == "missing":
        return f"'{key}' is missing."
    message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    given = f" (got {problem['input']!r})" if isinstance(problem["input"], str | int | float) else ""
    text = f"'{key}': {message}{given}" if key else message
    return text if text.endswith("?") else f"{text.rstrip('.')}."


def _keys_at(model: type[BaseModel], location: tuple[int | str, ...]) -> list[str]:
    for part in location:
        for name, field in model.model_fields.items():
            if part in (name, field.alias):
                model = next((each for each in _types_in(field.annotation) if issubclass(each, BaseModel)), model)
                break
    return [field.alias or name for name, field in model.model_fields.items()]


def _types_in(annotation: Any) -> Iterator[type[Any]]:
    if isinstance(annotation, type):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _types_in(argument)
