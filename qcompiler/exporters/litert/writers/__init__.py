"""The op writers. Each says in float LiteRT ops what one ONNX op computes; integers come later, for all alike."""

from qcompiler.exporters.litert.writers import (  # noqa: F401 - importing fills the table
    convolution,
    elementwise,
    pooling,
    products,
    recurrent,
    reductions,
    resizing,
    shapes,
)
from qcompiler.exporters.litert.writers.table import WRITERS, Site

__all__ = ["WRITERS", "Site"]
