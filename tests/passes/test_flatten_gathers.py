import numpy as np
import pytest

from qcompiler.passes.flatten_gathers import FlattenGathers
from tests.graphs import apply, assert_same_outputs, model, op_types, samples


def gathering(indices, shape="2,3,4", attributes=""):
    indices = np.array(indices, np.int64)
    axes = ",".join("ABCD"[: indices.ndim + 2 - indices.shape[-1] - bool(attributes)])
    return model(f"g (float[{shape}] x) => (float[{axes}] y) {{ y = GatherND{attributes}(x, i) }}", i=indices)


@pytest.mark.parametrize(
    ("before", "expected"),
    [
        (gathering(np.indices((2, 3)).reshape(2, 1, 6).T), ["Reshape"]),
        (gathering([[1, -1], [0, 0], [-2, 1]]), ["Reshape", "Gather"]),
        (gathering([1, 2]), ["Reshape", "Gather"]),
        (gathering([[1, 2]], shape="N,3,4"), ["GatherND"]),
        (gathering([[1], [0]], attributes="<batch_dims=1>"), ["GatherND"]),
    ],
)
def test_constant_indices_into_a_fixed_shape_become_plain_ops(before, expected):
    after = apply(FlattenGathers(), before)
    assert op_types(after) == expected
    assert_same_outputs(before, after, samples(before, 2))
