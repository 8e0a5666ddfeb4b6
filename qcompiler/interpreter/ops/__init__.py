"""ONNX operators as torch functions. Importing this package registers the built-in ones."""

from qcompiler.interpreter.ops import (  # noqa: F401
    attention,
    control,
    convolution,
    detection,
    elementwise,
    fused,
    indexing,
    linear,
    normalization,
    quantization,
    recurrent,
    reduction,
    resize,
    shapes,
    spectral,
)
from qcompiler.interpreter.ops.registry import register_op, registered_ops

__all__ = ["register_op", "registered_ops"]
