"""Refits pair the right rows, also where values decide which row is where."""

import numpy as np
import onnx
import pytest

import qcompiler as qc
from qcompiler.fitting import rows
from qcompiler.fitting.routing import routed
from qcompiler.ir import serialize
from qcompiler.ir.model import Model
from tests.graphs import assert_same_outputs, model, run, samples, sqnr
from tests.networks import residual

# Each takes tokens `t` [16, 32] and their scores `g` [16], and gives `c`.
SELECTIONS = {
    "threshold": "k = Greater(g, zero)  c = Compress<axis=0>(t, k)",
    "nonzero": "k = Greater(g, zero)  n = NonZero(k)  i = Reshape(n, flat)  c = Gather(t, i)",
    "sorting": "v, i = TopK(g, all)  c = Gather(t, i)",
    "dispatch": "v, i = TopK(g, all)  hot = OneHot(i, all, ends)  c = MatMul(hot, t)",
    "argmax": "p = Reshape(g, pairs)  i = ArgMax<axis=0, keepdims=0>(p)  c = Gather(t, i)",
}
MIXING = np.random.default_rng(0).normal(size=(8, 32))


def experts(selection):
    """An error in `a` changes which tokens go through `e` and `o`, and their order."""
    text = f"""g (float[1,16,32] x) => (float[8] y) {{
        t = Reshape(x, tokens)  a = MatMul(t, wa)  ra = Relu(a)  s = MatMul(ra, ws)  g = Reshape(s, flat)
        {selection}
        e = MatMul(c, we)  re = Relu(e)  o = MatMul(re, wo)  y = ReduceSum<keepdims=0>(o, first) }}"""
    shapes = {"tokens": [-1, 32], "flat": [-1], "all": [16], "pairs": [2, 8], "first": [0]}
    random = np.random.default_rng(1)
    we = random.normal(size=(32, 16)).astype(np.float32) / 8
    return model(
        text, wa=(32, 32), ws=(32, 1), we=np.concatenate([we, we / 2], 1), wo=(32, 8), zero=0.0,
        ends=np.float32([0, 1]), **{name: np.array(each) for name, each in shapes.items()},
    )  # fmt: skip


def tokens(count, seed):
    random = np.random.default_rng(seed)
    return (random.normal(size=(count, 16, 8)) @ MIXING + 0.05 * random.normal(size=(count, 16, 32))).astype("f4")


def expert_quality(result):
    """Of the layers behind the selection by themselves: a row that is chosen otherwise would drown their error."""
    x, found = tokens(16, 9).reshape(-1, 32), []
    for proto in (experts(SELECTIONS["sorting"]), result.model):
        graph = proto.graph
        first, last = (next(node for node in graph.node if node.name == n or n in node.output) for n in "eo")
        part = onnx.utils.Extractor(onnx.shape_inference.infer_shapes(proto)).extract_model(
            first.input[:1], last.output
        )
        for info in (*part.graph.input, *part.graph.value_info, *part.graph.output):
            info.type.tensor_type.ClearField("shape")
        found.append(run(part, {first.input[0]: x})[0])
    return sqnr(*found)


@pytest.mark.parametrize("name", SELECTIONS)
def test_behind_a_selection_the_refit_is_as_good_as_error_feedback(name):
    options = {"weight_bits": 4, "activation_bits": "float", "rules": [{"select": {"name": "a"}, "weight_bits": 2}]}
    refitted, plain = (
        qc.quantize(experts(SELECTIONS[name]), tokens(64, 2), passes={"refit_layers": refit}, **options)
        for refit in (True, False)
    )
    assert "cannot be paired" not in refitted.report.model_dump_json()
    assert expert_quality(refitted) > expert_quality(plain) - 0.2


@pytest.mark.parametrize("name", ["threshold", "sorting"])
def test_pruning_repairs_behind_a_selection(name):
    options = {"keep": "weights=55%", "score": "magnitude", "channel_group": 1}
    result, bare = (qc.prune(experts(SELECTIONS[name]), tokens(64, 2), repair=on, **options) for on in (True, False))
    kept = {layer.name: sum(layer.mask) for layer in result.report.layers}
    assert max(kept["a"], kept["e"]) < 32
    assert not any("not repaired" in text for text in result.report.warnings)
    assert expert_quality(result) > expert_quality(bare) + 6


def test_a_mask_that_leaves_values_in_place_selects_nothing():
    proto = model(
        """g (float[N,8] x, int64[N] ids) => (float[N,8] y, float[N,N] z) {
            a = MatMul(x, w)  k = Greater(a, zero)  kept = Where(k, a, x)  f = Cast<to=1>(k)  m = Mul(kept, f)
            size = Shape(m)  r = Reshape(m, size)  y = Gather(r, ids)
            turned = Transpose(f)  z = MatMul(x, turned) }""",
        w=(8, 8),
        zero=0.0,
    )
    serialize.infer_types(program := serialize.read(Model.from_proto(proto)))
    assert routed(program, ["w"]) == {"z"}


def test_a_layer_that_cannot_be_paired_keeps_its_error_feedback(monkeypatch):
    proto = model("g (float[N,16,32] x) => (float[N,16,8] y) { y = MatMul(x, w) }", w=(32, 8))
    monkeypatch.setattr(rows, "_finite", lambda *given: False)
    declined, rounded, nearest = (
        qc.quantize(proto, tokens(64, 2), weight_bits=4, passes=passes)
        for passes in ({}, {"refit_layers": False}, {"refit_layers": False, "round_weights": False})
    )
    assert "cannot be paired" in declined.report.model_dump_json()
    feeds = {"x": tokens(16, 9)}
    levels = [sqnr(run(proto, feeds)[0], run(each.model, feeds)[0]) for each in (declined, rounded, nearest)]
    assert levels[0] > levels[1] - 0.1 > levels[2] + 6


def test_pruning_does_not_depend_on_how_often_the_original_runs(monkeypatch):
    once = qc.prune(proto := residual(), samples(proto), keep="macs=60%", score="magnitude").model
    monkeypatch.setattr(rows, "_KEPT_BYTES", 200_000)
    assert_same_outputs(once, qc.prune(proto, samples(proto), keep="macs=60%", score="magnitude").model)
