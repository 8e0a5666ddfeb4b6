"""The stored form of what a quantizer's tensors do not say: its format, bounds and method of training."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qcompiler.errors import ConfigError, brief
from qcompiler.ir.quantizer import Format
from qcompiler.training.quantizers import Start, TrainableQuantizer, make_quantizer

SETTINGS_VERSION = 1


def packed(settings: Mapping[str, Mapping[str, Any]]) -> Tensor:
    table = {"format_version": SETTINGS_VERSION, "quantizers": settings}
    return torch.frombuffer(bytearray(json.dumps(table, sort_keys=True).encode()), dtype=torch.uint8)


def unpacked(state: Tensor) -> dict[str, dict[str, Any]]:
    try:
        table = json.loads(bytes(state.cpu().to(torch.uint8).tolist()))
        if (found := table["format_version"]) > SETTINGS_VERSION:
            raise ConfigError(
                f"the checkpoint has format {found}; this qcompiler reads {SETTINGS_VERSION}. Upgrade it."
            )
        return dict(table["quantizers"])
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ConfigError(f"the checkpoint's quantizer settings are damaged ({brief(error)}).") from error


def of(start: Start, method: str | None) -> dict[str, Any]:
    grid = {name: int(getattr(start.quantizer, name)) for name in ("low", "high", "signed")}
    largest = None if math.isinf(start.largest_scale) else start.largest_scale
    table = None if start.quantizer.table is None else start.quantizer.table.tolist()
    zero_point = start.quantizer.zero_point
    return {
        "method": method,
        "format": dataclasses.asdict(start.format),
        "largest_scale": largest,
        "table": table,
        "zero_point_moves": bool(((zero_point > grid["low"]) & (zero_point < grid["high"])).any()),
        **grid,
    }


def remade(key: str, start: Start, settings: Mapping[str, Any]) -> TrainableQuantizer:
    low, high = settings["low"], settings["high"]
    format, table = Format(**settings["format"]), settings["table"]
    if (format.granularity, format.block_size) != (start.format.granularity, start.format.block_size):
        raise ConfigError(f"the checkpoint is of another model: it has '{key}' as {format}, not {start.format}.")
    zero_point = np.full_like(start.quantizer.zero_point, low + settings["zero_point_moves"])  # until it is loaded
    quantizer = replace(start.quantizer, low=low, high=high, signed=bool(settings["signed"]), zero_point=zero_point)
    quantizer = replace(quantizer, table=None if table is None else np.array(table))
    start = replace(start, format=format, quantizer=quantizer, largest_scale=settings["largest_scale"] or math.inf)
    return make_quantizer(start, settings["method"] or "ste")
