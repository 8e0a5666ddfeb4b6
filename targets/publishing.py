"""Descriptors and their schema as text."""

from __future__ import annotations

import json
from typing import Any

from qcompiler.targets.schema import FORMAT_VERSION, Target


def as_toml(target: Target) -> str:
    """A file that loads as the same target, with nothing left to `extends`."""
    import tomlkit

    table = target.model_dump(mode="json", exclude_unset=True, exclude_none=True, exclude={"extends"})
    return tomlkit.dumps({"format_version": FORMAT_VERSION, **table})


def json_schema() -> str:
    """The text of schema.json. It describes a file as it may be written: one that extends another gives only a part."""
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **Target.model_json_schema()}
    del schema["required"]  # the name comes from the file's
    for key in ("formats", "sets", "fusions"):
        tables = schema["properties"][key]
        tables["additionalProperties"] = {"anyOf": [tables["additionalProperties"], {"const": False}]}
    whole: dict[str, Any] = {
        key: {"additionalProperties": {"required": schema["$defs"][name].pop("required")}}
        for key, name in {"formats": "Formats", "fusions": "Fusion"}.items()
    }
    whole["sets"] = {"additionalProperties": {"anyOf": [{"required": [key]} for key in ("ops", "module", "scope")]}}
    schema |= {"if": {"not": {"required": ["extends"]}}, "then": {"properties": whole}}
    return json.dumps(_with_single_items(schema), indent=2, ensure_ascii=False) + "\n"


def _with_single_items(part: Any) -> Any:
    """One item stands for a list of one. Titles only repeat the keys."""
    if isinstance(part, list):
        return [_with_single_items(item) for item in part]
    if not isinstance(part, dict):
        return part
    part = {key: _with_single_items(item) for key, item in part.items() if key != "title"}
    if part.get("type") != "array" or part.get("minItems", 0) > 1:
        return part
    about = {key: part.pop(key) for key in ("description", "default") if key in part}
    return {**about, "anyOf": [part["items"], part]}
