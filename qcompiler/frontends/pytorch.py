"""The PyTorch front end: an `nn.Module`, an exported program or a `.pt2` file becomes a checked float ONNX model."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import onnx

from qcompiler.extras import require
from qcompiler.frontends.equivalence import ExampleFn
from qcompiler.frontends.silence import silenced

if TYPE_CHECKING:
    import torch


def convert(
    source: torch.nn.Module | torch.export.ExportedProgram | Path, example: ExampleFn | None, nones: Sequence[str] = ()
) -> onnx.ModelProto:
    """Export `source` in eval mode with a dynamic batch, and check the result against it."""
    require("torch", "a PyTorch model")
    with silenced():
        import torch

        from qcompiler.frontends import pt2, torch_export

        if isinstance(source, str | os.PathLike):
            source = pt2.load(Path(source))
        if isinstance(source, torch.export.ExportedProgram):
            model, why_fixed = torch_export.convert_program(source, example)
        else:
            model, why_fixed = torch_export.convert_module(source, example, nones)
    if why_fixed:
        size = model.graph.input[0].type.tensor_type.shape.dim[0].dim_value
        logging.getLogger("qcompiler").warning("the batch size is fixed at %d: %s", size, why_fixed)
    return model
