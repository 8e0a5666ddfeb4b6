"""Checkpoints: one safetensors file, whose metadata holds a JSON object under the key `qcompiler`."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from qcompiler.data import Dataset
from qcompiler.data.samples import digest
from qcompiler.errors import ConfigError, brief
from qcompiler.files import atomic_write
from qcompiler.ir.model import Model, graphs
from qcompiler.ir.serialize import MODULES_KEY
from qcompiler.job.split import Split

FORMAT_VERSION = 1
_KEY = "qcompiler"
_BROKEN = (safetensors.SafetensorError, OSError, ValueError, KeyError, TypeError)


@dataclass(frozen=True)
class Checkpoint:
    """A file of another `job` or other `data` is neither used nor overwritten."""

    path: Path
    job: str  # see `job_of`
    data: str  # see `data_of`; the first release did not store it

    def save(self, state: Mapping[str, Any]) -> None:
        """`state` is made of dicts, lists, tensors and whatever JSON holds."""
        tensors: dict[str, Tensor] = {}
        table = {"format_version": FORMAT_VERSION, "job": self.job, "data": self.data}
        table |= {"state": _packed(state, "", tensors)}
        with atomic_write(self.path) as file:
            file.write(safetensors.torch.save(tensors, {_KEY: json.dumps(table)}))

    def load(self) -> dict[str, Any] | None:
        """The state that was saved last, or None if there is no file."""
        if not self.path.exists():
            return None
        advice = "Delete it to start afresh, or name another with --checkpoint."
        try:
            with safetensors.safe_open(self.path, "pt") as file:
                table = json.loads(file.metadata()[_KEY])
                if (found := table["format_version"]) > FORMAT_VERSION:
                    raise ConfigError(
                        f"the checkpoint '{self.path}' has format {found}; this qcompiler reads {FORMAT_VERSION}. "
                        "Upgrade it."
                    )
                if (table["job"], table.get("data", self.data)) != (self.job, self.data):
                    raise ConfigError(f"the checkpoint '{self.path}' is of another model, data or settings. {advice}")
                return dict(_unpacked(table["state"], file))
        except _BROKEN as error:
            raise ConfigError(f"'{self.path}' is not a whole checkpoint ({brief(error)}). {advice}") from error


def job_in(path: Path) -> str | None:
    """That of the checkpoint at `path`. None if there is no whole one: `Checkpoint.load` says why."""
    with contextlib.suppress(*_BROKEN), safetensors.safe_open(path, "pt") as file:
        return str(json.loads(file.metadata()[_KEY])["job"])
    return None


def job_of(settings: Mapping[str, Any], models: Sequence[Model], data: Dataset) -> str:
    """What a checkpoint must have been made from. `settings` count by their `repr`, and `data` by a few samples."""
    identity = hashlib.sha256(repr(settings).encode())
    for model in models:
        identity.update(_without_classes(model.proto.graph).SerializeToString(deterministic=True))
        for array in model.weights.values():
            identity.update(digest(array))
    identity.update(str(len(data)).encode())
    for batch in data.sample(64).batches(16):
        for array in [*batch.feeds.values(), *([] if batch.labels is None else [batch.labels])]:
            identity.update(digest(array))
    return identity.hexdigest()


def _without_classes(graph: onnx.GraphProto) -> onnx.GraphProto:
    """Earlier releases recorded none for a teacher's nodes, and their checkpoints must still match."""
    copy = onnx.GraphProto()
    copy.CopyFrom(graph)
    for node in (node for part in graphs(copy) for node in part.node):
        for entry in [entry for entry in node.metadata_props if entry.key == MODULES_KEY]:
            node.metadata_props.remove(entry)
    return copy


def data_of(split: Split) -> str:
    """The identity of every sample and label that the split was made from."""
    return "".join(each.origin.identity() for each in (split.fitting, split.training) if each is not None)


def _packed(item: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """Dicts become lists of pairs, since an optimizer's keys are numbers and JSON's are not."""
    if isinstance(item, Tensor):
        tensors[name] = item.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        return {"tensor": name}
    if isinstance(item, Mapping):
        return {"dict": [[key, _packed(each, f"{name}/{key}".lstrip("/"), tensors)] for key, each in item.items()]}
    if isinstance(item, list | tuple):
        return [_packed(each, f"{name}/{index}", tensors) for index, each in enumerate(item)]
    return item


def _unpacked(item: Any, file: Any) -> Any:
    if isinstance(item, list):
        return [_unpacked(each, file) for each in item]
    if not isinstance(item, dict):
        return item
    if "tensor" in item:
        return file.get_tensor(item["tensor"]).clone()  # the file is mapped, and will be replaced
    return {key: _unpacked(each, file) for key, each in item["dict"]}
