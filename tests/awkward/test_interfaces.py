"""Masks, sizes, unusual inputs and outputs, names and metadata."""

import numpy as np
import onnx
import pytest

import qcompiler as qc
from tests.graphs import model, op_types, run, samples, sqnr
from tests.judging import integer_weighted, interface, judge

LOWEST = float(np.finfo(np.float32).min)
K, P, M = (8, 8, 3, 3), (8, 8, 1, 1), (8, 8)
MASKS = {
    "where": "m = Where(keep, s, low)",
    "where_then_add": "a = Where(keep, zero, low)  m = Add(s, a)",
    "trilu": "h = Shape(s)  f = Expand(low, h)  a = Trilu(f, one)  m = Add(s, a)",
    "mul": "f = Cast<to=1>(keep)  i = Sub(unit, f)  a = Mul(i, low)  m = Add(s, a)",
    "input": "m = Add(s, bias)",
}


@pytest.mark.parametrize("low", [-np.inf, -1e4, LOWEST])
@pytest.mark.parametrize("name", MASKS)
def test_a_mask_sets_no_scale(name, low):
    low = -1e9 if name == "mul" and low == -np.inf else low
    text = f"""g (float[N,8,8] x, bool[N,1,8] keep, float[N,1,8] bias) => (float[N,8,8] y) {{
        s = Conv(x, w)  {MASKS[name]}  p = Softmax(m)  v = MatMul(p, x)  y = MatMul(v, k) }}"""
    before = model(text, w=(8, 8, 1), k=M, low=low, zero=0.0, unit=1.0, one=np.array(1))

    def data(count, seed):
        keep = np.arange(8) < np.random.default_rng(seed).integers(2, 9, (count, 1, 1))
        return {**samples(before, count, seed), "keep": keep, "bias": np.where(keep, 0, low).astype(np.float32)}

    judge(before, 2, data=data)


@pytest.mark.parametrize("low", [-np.inf, -1e4, -1e9, LOWEST])
@pytest.mark.parametrize(("layer", "shape"), [("Conv", (8, 1)), ("MatMul", (8,))])
def test_a_constant_mask_is_not_taken_for_a_bias(layer, shape, low):
    text = f"""g (float[N,8,8] x) => (float[N,8,8] y) {{
        s = {layer}(x, w)  m = Add(s, mask)  y = Softmax<axis={-len(shape)}>(m) }}"""
    mask = np.where(np.arange(8) < 5, 0, low).astype(np.float32).reshape(shape)
    judge(model(text, w=(8, 8, 1) if layer == "Conv" else M, mask=mask), 1)


IMAGE = "g (float[N,8,6,6] x) => (float[N,C,H,W] y"
CASES = {
    "relu_input_is_an_output": (2, IMAGE + ", float[N,8,4,4] c) { c = Conv(x, w) r = Relu(c) y = Conv(r, k) }", {}),
    "relu_output_is_an_output": (2, IMAGE + ", float[N,8,4,4] r) { c = Conv(x, w) r = Relu(c) y = Conv(r, k) }", {}),
    "relu_input_is_read_again": (2, IMAGE + ") { c = Conv(x, w) r = Relu(c) s = Sub(c, r) y = Conv(s, k) }", {}),
    "clip_away_from_zero": (2, IMAGE + ") { c = Conv(x, w) r = Clip(c, lo, hi) y = Conv(r, k) }",
        {"lo": -1.5, "hi": -0.2}),
    "clip_with_crossed_bounds": (2, IMAGE + ") { c = Conv(x, w) r = Clip(c, lo, hi) y = Conv(r, k) }",
        {"lo": 0.0, "hi": -1.0}),
    "clip_with_a_computed_bound": (2, """g (float[1,8,6,6] x) => (float[1,8,4,4] y) { c = Conv(x, w)
        h = ReduceMean<keepdims=0>(c)  r = Clip(c, "", h)  y = Conv(r, k) }""", {}),
    "clip_then_relu": (2, IMAGE + ') { c = Conv(x, w) l = Clip(c, "", hi) r = Relu(l) y = Conv(r, k) }', {"hi": 0.5}),
    "pad_with_a_value": (2, IMAGE + ") { c = Conv(x, w) r = Relu(c) p = Pad(r, pads, v) y = Conv(p, k) }",
        {"pads": np.array([0, 0, 1, 1, 0, 0, 1, 1]), "v": -3.0}),
    "pool_with_indices": (2, IMAGE + """, int64[N,8,2,2] i) { c = Conv(x, w)
        p, i = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c)  y = Conv(p, k) }""", {}),
    "one_tensor_under_two_names": (1, IMAGE + ", float[N,C,H,W] z) { c = Conv(x, w) y = Identity(c) z = Identity(c) }",
        {}),
    "one_output_listed_twice": (1, IMAGE + ", float[N,C,H,W] y) { y = Conv(x, w) }", {}),
    "constant_output": (1, IMAGE + ", int64[2] z) { y = Conv(x, w) z = Constant<value_ints=[3,4]>() }", {}),
    "shape_output": (1, IMAGE + ", int64[4] z) { y = Conv(x, w) z = Shape(y) }", {}),
    "class_output": (1, "g (float[N,8,6,6] x) => (int64[N,1,4,4] y) { c = Conv(x, w) y = ArgMax<axis=1>(c) }", {}),
    "scalar_output": (1, "g (float[1,8,6,6] x) => (float y) { c = Conv(x, w) y = ReduceL2<keepdims=0>(c) }", {}),
    "scalar_inside": (2, """g (float[1,8,6,6] x) => (float[1,8,4,4] y) { c = Conv(x, w)
        s = ReduceMax<keepdims=0>(c)  m = Mul(c, s)  y = Conv(m, k) }""", {}),
    "empty_slice": (2, IMAGE + """, float[N,8,0,4] z) { c = Conv(x, w)  e = Slice(c, o, o, two)
        z = Relu(e)  j = Concat<axis=2>(e, c)  y = Conv(j, k) }""", {"o": np.array([0]), "two": np.array([2])}),
    "empty_weight": (1, IMAGE + ", float[N,8,6,0] z) { y = Conv(x, w) z = MatMul(x, e) }",
        {"e": np.zeros((6, 0), "f")}),
    "often_empty_selection": (2, """g (float[1,8,6,6] x) => (float[A,8] y) { c = Conv(x, w)  f = Reshape(c, rows)
        e = Reshape(x, flat)  t = Slice(e, o, n)  g = Greater(t, high)  s = Compress<axis=0>(f, g)
        y = MatMul(s, v) }""",
        {"rows": np.array([-1, 8]), "flat": np.array([-1]), "high": 1.5, "v": M,
         "o": np.array([0]), "n": np.array([16])}),
    "fixed_batch_of_four": (2, """g (float[4,8,6,6] x) => (float[4,5] y) { c = Conv(x, w)  f = Reshape(c, s)
        y = MatMul(f, v) }""", {"s": np.array([4, 128]), "v": (128, 5)}),
    "batch_folded_into_rows": (2, """g (float[N,8,6,6] x) => (float[A,5] y) { c = Conv(x, w)  f = Reshape(c, s)
        y = MatMul(f, v) }""", {"s": np.array([-1, 16]), "v": (16, 5)}),
    "divided_by_its_size": (2, """g (float[N,8,H,W] x) => (float[N,8,A,B] y) { c = Conv(x, w)  s = Shape<start=3>(c)
        f = Cast<to=1>(s)  q = Sqrt(f)  d = Div(c, q)  y = Conv(d, k) }""", {}),
    "layer_beside_a_predicted_size": (2, """g (float[1,8,6,6] x) => (float[1,8,1,4] y) { c = Conv(x, w)
        m = ReduceMax(x)  f = Reshape(m, one)  i = Cast<to=7>(f)  s = Slice(c, o, i, two)  d = Conv(s, k)
        y = ReduceMax<axes=[2]>(d) }""",
        {"one": np.array([1]), "o": np.array([0]), "two": np.array([2])}),
    "runtime_op_between_layers": (2, '<ir_version: 10, opset_import: ["": 17, "com.microsoft": 1]>' + IMAGE + """) {
        c = Conv(x, w)  e = com.microsoft.Trilu(c)  s = Softplus(e)  y = Conv(s, k) }""", {}),
    "runtime_op_before_float_ops": (2, '<ir_version: 10, opset_import: ["": 17, "com.microsoft": 1]>' + IMAGE + """) {
        e = com.microsoft.Trilu(x)  c = Conv(e, w)  j = Concat<axis=2>(c, c)  p = GlobalAveragePool(j)
        y = Conv(p, k) }""", {}),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_graph(name):
    quantized, text, given = CASES[name]
    judge(model(text, w=K, k=P, **given), quantized, db=22)


def test_a_classifier_with_string_and_map_outputs():
    text = """<ir_version: 10, opset_import: ["": 17, "ai.onnx.ml": 2]>
        g (float[N,8] x) => (string[N] label, seq(map(int64, float)) scores, seq(float[N,3]) both) {
        a = MatMul(x, w)  p = Softmax(a)  i = ArgMax<axis=1, keepdims=0>(p)  label = Gather(names, i)
        scores = ai.onnx.ml.ZipMap<classlabels_int64s=[4,5,6]>(p)  both = SequenceConstruct(a, p) }"""
    before = model(text, w=(8, 3), names=np.array(["cat", "dög", "eel"], object))
    after = qc.quantize(before, samples(before), debug=True).model
    assert (interface(after), integer_weighted(after)) == (interface(before), 1)
    want, got = run(before, samples(before)), run(after, samples(before), optimized=True)
    assert np.mean(want[0] == got[0]) > 0.9
    assert got[1][0] == pytest.approx(want[1][0], abs=0.03)
    assert sqnr(want[2], got[2]) > 30


def test_a_model_with_nothing_to_quantize_comes_back_with_a_warning():
    result = judge(model("g (float[N,8] x) => (float[N,8] y) { y = Sin(x) }"), 0, db=100)
    assert op_types(result.model) == ["Sin"]
    assert "Nothing was quantized" in str(result.report)


def test_a_model_with_no_nodes():
    assert op_types(judge(model("g (float[N,8] x) => (float[N,8] x) {}"), 0).model) == []


def test_nodes_in_any_order_with_one_name_and_tensors_with_any():
    before = model("g (float[N,8] x) => (float[N,8] y) { a = MatMul(x, w) b = Relu(a) y = MatMul(b, k) }", w=M, k=M)
    names = {"x": "in put:0", "a": "in put:0_q", "b": "\x1b[2J\n<0>", "w": "../w", "k": "k" * 2000, "y": "выход[/b]"}
    for named in (*before.graph.input, *before.graph.output, *before.graph.initializer):
        named.name = names[named.name]
    for node in before.graph.node:
        node.name, node.input[:], node.output[:] = "<7>", map(names.get, node.input), map(names.get, node.output)
    like = onnx.ModelProto.FromString(before.SerializeToString())
    for number, node in enumerate(like.graph.node):
        node.name = str(number)
    before.graph.node.reverse()
    judge(before, 2, like=like)


def test_metadata_is_kept_and_local_paths_are_not():
    before = model("g (float[N,8] x) => (float[N,8] y) { y = MatMul(x, w) }", w=M)
    before.doc_string, before.model_version, before.domain = (
        "Spam/ham, see https://example.org/home/a/b",
        7,
        "org.example",
    )
    before.graph.doc_string = "converted from /home/ada/runs/saved_model"
    before.graph.input[0].doc_string = "features"
    before.graph.node[0].doc_string = 'File "/home/ada/net.py", line 3'
    for holder in (before.graph, before.graph.node[0], before.graph.input[0], before.graph.initializer[0]):
        holder.metadata_props.add(key="pkg.torch.onnx.stack_trace", value="/home/ada/net.py:3")
    onnx.helper.set_model_props(before, {"labels": "a/b,/c", "about": r"trained on C:\Users\ada\coco.yaml"})
    after = judge(before, 1).model
    assert b"ada" not in after.SerializeToString().replace(b"metadata", b"")
    assert (after.doc_string, after.model_version, after.domain) == (before.doc_string, 7, "org.example")
    assert (after.graph.doc_string, after.graph.input[0].doc_string) == ("converted from saved_model", "features")
    kept = {entry.key: entry.value for entry in after.metadata_props}
    assert (kept["labels"], kept["about"]) == ("a/b,/c", "trained on coco.yaml")


def test_a_chain_of_ops_that_pass_integers_through_may_be_longer_than_the_stack():
    chain = " ".join(f"t{n + 1} = Reshape(t{n}, {'image' if n % 2 else 'rows'})" for n in range(600))
    text = f"g (float[N,8,2,2] x) => (float[N,8,2,2] y) {{ t0 = Conv(x, w)  {chain}  y = Conv(t600, w) }}"
    before = model(text, w=P, rows=np.array([-1, 32]), image=np.array([-1, 8, 2, 2]))
    assert qc.quantize(before, samples(before), target="imx500").report.sqnr_db > 25
