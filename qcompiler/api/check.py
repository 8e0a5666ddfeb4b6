"""`check`: does a QDQ model suit a target?"""

from __future__ import annotations

import onnx

from qcompiler import frontends, targets
from qcompiler.errors import ModelError
from qcompiler.files import PathLike
from qcompiler.qdq.checking import violations
from qcompiler.runtime.validation import complaint
from qcompiler.targets.conformance import Violation
from qcompiler.targets.schema import Target


def check(model: onnx.ModelProto | PathLike, target: PathLike | Target = "ort-cpu") -> list[Violation]:
    """Every way in which a QDQ ONNX model, from any tool, breaks the target's rules. Empty if it conforms.

    The model is judged by its nodes and integers. What its metadata says is ignored, and it is not run.
    """
    descriptor = targets.load(target)
    if not frontends.is_onnx(model):
        raise ModelError("`check` takes a quantized ONNX model, as a path or a ModelProto. Quantize this one first.")
    loaded, _ = frontends.load(model)
    if fault := complaint(loaded):  # the other rules take a valid model for granted
        return [Violation("", "invalid_onnx", f"ONNX's checker refuses the model: {fault}")]
    return violations(loaded, descriptor)
