"""What a pruned model should compute, worked out from the report's masks with none of pruning's own code."""

import numpy as np
import onnx
import torch

import qcompiler as qc
from qcompiler.interpreter.interpreter import Input, Interpreter
from tests.graphs import run, samples


def at_random(name, weights):
    return np.random.default_rng([len(weights), *name.encode()]).random(len(weights))


def pruned(proto, keep="weights=60%", data=None, **options):
    """By random scores, a channel at a time, with no repair."""
    defaults = {"score": at_random, "repair": False, "channel_group": 1}
    return qc.prune(proto, samples(proto, 8) if data is None else data, keep=keep, **(defaults | options))


def filled(x, kept, axis, value):
    return x.movedim(axis, -1).where(kept, value).movedim(-1, axis)


def unmarked(x, axis):
    return ~x.movedim(axis, 0).flatten(1).isnan().any(1)


def zeroed(proto, report, feeds):
    """The original's outputs. A removed channel is marked with NaN, and is zero for the layers that it reaches."""
    canonical = qc.convert(proto, feeds)
    module, layers = Interpreter(canonical), {layer.name: layer for layer in report.layers}
    for node in (node for node in canonical.graph.node if node.name in layers):
        mask, axis = torch.tensor(layers[node.name].mask), 1 if node.op_type.startswith("Conv") else -1
        module.attach(node.output[0], lambda y, mask=mask, axis=axis: filled(y, mask, axis, torch.nan))
        module.attach(Input(node.output[0], 0), lambda x, axis=axis: filled(x, unmarked(x, axis), axis, 0))
    with torch.no_grad():
        outputs = module.run({name: torch.from_numpy(x) for name, x in feeds.items()}, module.output_names)
    return [outputs[name].numpy() for name in module.output_names]


def assert_is_original_with_zeros(proto, result, feeds=None):
    feeds = samples(proto, 3, seed=7) if feeds is None else feeds
    for want, got in zip(zeroed(proto, result.report, feeds), run(result.model, feeds, optimized=True), strict=True):
        assert np.isfinite(want).all()
        assert got.shape == want.shape
        np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-4 * max(1.0, np.abs(want).max()))


def float_bytes(proto):
    arrays = map(onnx.numpy_helper.to_array, proto.graph.initializer)
    return sum(array.nbytes for array in arrays if array.dtype.kind == "f")


def kept(result):
    return {layer.name: layer.kept for layer in result.report.layers}
