"""Writing one node as several."""

from __future__ import annotations

from typing import Any

import numpy as np

from qcompiler.ir.model import Array
from qcompiler.ir.program import Node, Program, Tensor


class Expansion:
    """The nodes that take the place of `node`. Their outputs have no types until those are inferred again."""

    def __init__(self, program: Program, node: Node) -> None:
        self.program, self.node = program, node

    def __call__(self, op: str, *operands: Tensor | Array | float | list[int], **attributes: Any) -> Tensor:
        """Add a node. A float stands for a float32 constant, and an int or a list for an int64 one."""
        output = self.program.variable(f"{self.node.outputs[0].name}_{op.lower()}")
        return self.program.add(op, [self._tensor(each) for each in operands], output, self.node, **attributes)

    def _tensor(self, operand: Any) -> Tensor:
        if isinstance(operand, float | int | list):
            operand = np.array(operand, np.float32 if isinstance(operand, float) else np.int64)
        is_array = isinstance(operand, np.ndarray)
        return self.program.constant(f"{self.node.name}.constant", operand) if is_array else operand

    def finish(self, main: Tensor, *results: Tensor | None) -> None:
        """`results` stand for the node's outputs. The maker of `main` takes its name, by which rules know it."""
        outputs = list(self.node.outputs)
        self.program.remove(self.node)
        main.inputs[0].name = self.node.name
        for output, result in zip(outputs, results, strict=False):
            if output.name and result is not None:
                maker = result.inputs[0]
                self.program.redirect(result, output)
                maker.outputs[0] = output
