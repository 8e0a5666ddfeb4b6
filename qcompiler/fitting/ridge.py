"""Ridge regression, for each group of a layer by itself. Its strength may be chosen on rows that it has not seen."""

from __future__ import annotations

import contextlib
import functools

import numpy as np

from qcompiler.ir.model import Array

_TESTED = 0.2
_FACTOR = 3.0
_WEAKEST, _STRONGEST = 1e-4, 1e3
_FEW_GROUPS = 8  # more are small, and quicker solved in one call


def gram(x: Array) -> Array:
    """Of x, which is (groups, rows, columns)."""
    return np.asarray((x[0].T @ x[0])[None] if len(x) == 1 else x.swapaxes(1, 2) @ x)


class Ridge:
    def __init__(self, products: Array, strength: float) -> None:
        """`products` is the `gram` of the inputs."""
        variance = np.einsum("gii->gi", products)
        typical = variance.mean(1, keepdims=True)
        self._systems = products.copy()
        np.einsum("gii->gi", self._systems)[...] += np.where(typical > 1e-30, strength * (variance + 0.3 * typical), 1)
        self._factors = []
        if len(products) <= _FEW_GROUPS:
            from scipy.linalg import cho_factor

            with contextlib.suppress(np.linalg.LinAlgError):  # numpy then solves it in double precision
                self._factors = [cho_factor(system.T, check_finite=False) for system in self._systems]

    @classmethod
    def tuned(cls, x: Array, y: Array, weights: Array) -> Ridge:
        """For `y` (groups, rows, outputs), whose errors count by `weights`. Rows are in the samples' order."""
        seen = len(x[0]) - max(1, round(_TESTED * len(x[0])))
        products, cross = gram(x[:, :seen]), x[:, :seen].swapaxes(1, 2) @ y[:, :seen]

        def strength(step: int) -> float:
            return float(np.clip((0.003 + 0.5 * x.shape[2] / x.shape[1]) * _FACTOR**step, _WEAKEST, _STRONGEST))

        @functools.cache
        def error(step: int) -> float:
            left = y[:, seen:] - x[:, seen:] @ cls(products, strength(step) / (1 - _TESTED)).solve(cross)
            return float(np.sum(np.einsum("gro,gro->go", left, left, dtype=np.float64) * weights))

        best, way = 0, 1 if error(1) <= error(0) else -1
        while strength(best + way) != strength(best) and not error(best + way) > 0.997 * error(best):
            best += way
        products += gram(x[:, seen:])
        return cls(products, strength(best))

    def solve(self, cross: Array) -> Array:
        """The weights, from the products of inputs and outputs. Both are (groups, columns, outputs)."""
        if not self._factors:
            return np.asarray(np.linalg.solve(self._systems, cross))
        from scipy.linalg import cho_solve

        return np.stack([cho_solve(a, b, check_finite=False) for a, b in zip(self._factors, cross, strict=True)])
