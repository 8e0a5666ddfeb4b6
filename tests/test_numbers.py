"""Scales and integers against recorded ones, so that a refactor shows what it changed.

A last-bit difference between CPUs can flip a rounding, and error feedback carries that along its row. So a few integers
may differ. After a change that is meant, record them again with `python -m tests.test_numbers`.
"""

from pathlib import Path

import numpy as np
import pytest

import qcompiler as qc
from tests.graphs import constants, samples
from tests.networks import branches, residual
from tests.targets.networks import NETWORKS

RECORDED = Path(__file__).parent / "fixtures/numbers"
CASES = {
    "residual": (residual, {}),
    "gated": (NETWORKS["gated"], {}),
    "attention": (NETWORKS["attention"], {}),
    "residual-w4": (residual, {"weight_bits": 4}),
    "branches-budget": (branches, {"weight_bits": (2, 4, 8), "budget": "weights=5bits", "sensitivity": "measured"}),
    "branches-floor": (branches, {"weight_bits": 4, "min_sqnr": 22}),
}


def numbers(case):
    network, options = CASES[case]
    found = constants(qc.quantize(proto := network(), samples(proto, 160), **options).model)
    return {name: array if array.dtype.kind in "fiu" else array.astype(np.int8) for name, array in found.items()}


@pytest.mark.parametrize("case", CASES)
def test_scales_and_integers_are_the_recorded_ones(case):
    found, recorded = numbers(case), np.load(RECORDED / f"{case}.npz")
    assert sorted(found) == sorted(recorded)
    weights = [name for name, array in found.items() if array.dtype.itemsize == 1 and array.ndim > 1]
    assert np.concatenate([(found[name] == recorded[name]).ravel() for name in weights]).mean() > 0.9
    scales = [name for name in found if name.endswith("_s")]
    assert np.concatenate([np.isclose(found[n], recorded[n], 0.01, 0).ravel() for n in scales]).mean() > 0.9


if __name__ == "__main__":
    RECORDED.mkdir(exist_ok=True)
    for case in CASES:
        np.savez_compressed(RECORDED / f"{case}.npz", **numbers(case))
