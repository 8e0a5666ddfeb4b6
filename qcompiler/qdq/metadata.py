"""What a QDQ file says about itself: one JSON object, under the key `qcompiler` of the model's metadata."""

from __future__ import annotations

import dataclasses
import json
from typing import Any

import onnx
from pydantic import TypeAdapter

from qcompiler.errors import ModelError, brief
from qcompiler.ir.plan import Timeline
from qcompiler.ir.quantizer import Format
from qcompiler.version import __version__

KEY = "qcompiler"
FORMAT_VERSION = 1
_SCHEDULE = TypeAdapter(Timeline)


@dataclasses.dataclass
class Metadata:
    version: str = __version__
    target: str = ""
    target_version: int = 0
    groups: list[tuple[str, ...]] = dataclasses.field(default_factory=list)
    # By the name of the scale. The nodes cannot say that integers in an int8 stay within ±64, or that a scale must.
    formats: dict[str, Format] = dataclasses.field(default_factory=dict)
    fixed: list[str] = dataclasses.field(default_factory=list)  # scales that the target dictates
    schedule: Timeline | None = None


def write(model: onnx.ModelProto, metadata: Metadata) -> None:
    by_format: dict[Format, list[str]] = {}
    for scale, format in metadata.formats.items():
        by_format.setdefault(format, []).append(scale)
    default = dataclasses.asdict(Format())
    formats = [
        {**{key: item for key, item in dataclasses.asdict(format).items() if item != default[key]}, "scales": scales}
        for format, scales in by_format.items()
    ]
    table = {"format_version": FORMAT_VERSION, **vars(metadata), "formats": formats}
    table["schedule"] = metadata.schedule and _packed(metadata.schedule)
    remove(model)
    model.metadata_props.add(key=KEY, value=json.dumps(table, separators=(",", ":"), ensure_ascii=False))
    model.producer_name, model.producer_version = "qcompiler", __version__


def _packed(schedule: Timeline) -> dict[str, Any]:
    """A tensor may be live for thousands of steps, so its name is stored once, and the cuts hold its number."""
    numbers: dict[str, int] = {}
    cuts = [[numbers.setdefault(name, len(numbers)) for name in cut] for cut in schedule.tensors]
    return {**vars(schedule), "tensors": cuts, "names": list(numbers)}


def _unpacked(table: dict[str, Any]) -> Timeline:
    names = dict(enumerate(table.get("names", ())))
    tensors = [[names[number] for number in cut] for cut in table.get("tensors", ())]
    return _SCHEDULE.validate_python({**table, "tensors": tensors})


def is_in(model: onnx.ModelProto) -> bool:
    return any(entry.key == KEY for entry in model.metadata_props)


def remove(model: onnx.ModelProto) -> None:
    for index in reversed(range(len(model.metadata_props))):
        if model.metadata_props[index].key == KEY:
            del model.metadata_props[index]


def read(model: onnx.ModelProto) -> Metadata | None:
    """None for a file that another tool wrote."""
    text = next((entry.value for entry in model.metadata_props if entry.key == KEY), None)
    if text is None:
        return None
    try:
        table: dict[str, Any] = json.loads(text)
        if (found := table["format_version"]) > FORMAT_VERSION:
            raise ModelError(
                f"the model's metadata has format {found}; this qcompiler reads {FORMAT_VERSION}. Upgrade it."
            )
        formats = {}
        for entry in table["formats"]:
            scales = entry.pop("scales")
            formats.update(dict.fromkeys(scales, Format(**entry)))
        groups = [tuple(group) for group in table["groups"]]
        origin = table["version"], table["target"], table["target_version"]
        schedule = None if table.get("schedule") is None else _unpacked(table["schedule"])
        return Metadata(*origin, groups, formats, table["fixed"], schedule)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"the model's '{KEY}' metadata is damaged ({brief(error)}). Remove that entry.") from error
