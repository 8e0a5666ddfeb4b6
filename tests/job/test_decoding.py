import json
from collections import Counter

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import qcompiler as qc
from qcompiler.cli import app
from qcompiler.passes.widen_values import WidenValues
from tests.decoders import VOCABULARY, WIDTH, Loop, decoder, divergence, log_probabilities, text, tokenizer, written
from tests.graphs import model, sqnr


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoder")
    onnx.save(decoder(), folder / "model.onnx")
    tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "text.txt").write_text(text())
    return folder


def compiled(folder, **options):
    return qc.quantize(folder / "model.onnx", folder / "text.txt", **options)


@pytest.fixture(scope="module")
def default(folder):
    return compiled(folder)


@pytest.fixture(scope="module")
def narrow(folder):
    return compiled(folder, weight_bits=4)


def ops(proto):
    return Counter(node.op_type for node in proto.graph.node)


def test_with_no_options_every_layer_runs_on_integers_and_the_interface_stays(default):
    report, source = default.report, decoder().graph
    assert (default.model.graph.input, default.model.graph.output) == (source.input, source.output)
    assert all(layer.integer_kernel for layer in report.layers if layer.weights)
    assert not report.violations and not any(node.domain for node in default.model.graph.node)
    assert "scaled at run time" in report.form and "rotated" in report.form
    assert divergence(default.model) < 0.005


def test_the_summary_leads_with_perplexity_and_times_a_prompt_and_decoding(default):
    assert [output.name for output in default.report.outputs] == ["logits"]
    labels = [line.split()[0] for line in str(default.report).splitlines()]
    assert {"Form", "Prompt", "Decoding"} <= set(labels) and "Latency" not in labels
    assert "'logits': perplexity" in str(default.report) and "held-out windows" in str(default.report)
    assert type(default.report).model_validate_json(default.report.model_dump_json()) == default.report


def test_the_figures_are_those_of_a_loop_on_other_text(narrow):
    ids, (found,) = written(16, 256, 2), narrow.report.outputs
    want, got = (log_probabilities(each, ids[:, :-1]) for each in (decoder(), narrow.model))
    before, after = (-np.take_along_axis(each, ids[:, 1:, None], 2).mean() for each in (want, got))
    assert found.float_perplexity == pytest.approx(np.exp(before), rel=0.15)
    assert found.rise_interval[0] - 1 < 100 * np.expm1(after - before) < found.rise_interval[1] + 1
    assert found.agreement == pytest.approx(100 * np.mean(want.argmax(2) == got.argmax(2)), abs=3)


@pytest.mark.parametrize("options", [{}, {"weight_bits": 4}, {"activation_bits": "float"}])
def test_a_tied_table_is_stored_once_and_lifts(folder, options):
    result = compiled(folder, **options)
    tables = [each for each in result.model.graph.initializer if sorted(each.dims) == [WIDTH, VOCABULARY]]
    assert sum("table" in each.name or "head" in each.name for each in tables) == 1
    assert not result.report.violations and not qc.check(result.model, "ort-cpu")


def test_rotation_and_the_refit_each_gain_at_four_bits(folder, narrow):
    unfitted = compiled(folder, weight_bits=4, passes={"refit_layers": False})
    plain = compiled(folder, weight_bits=4, passes={"refit_layers": False, "rotate_stream": False})
    assert divergence(narrow.model) < 0.9 * divergence(unfitted.model)
    assert divergence(unfitted.model) < 0.8 * divergence(plain.model)
    assert "uint4 (asymmetric, per block of 64)" in narrow.report.form


@pytest.mark.parametrize("ids", [written()[:1, :130], np.tile(np.arange(16), (8, 16))], ids=["little", "foreign"])
def test_poor_text_is_no_worse_than_none(ids):
    blind = qc.quantize(decoder(), weight_bits=4)
    assert blind.report.verdict.kind == "undecided" and not blind.report.outputs
    assert divergence(qc.quantize(decoder(), {"input_ids": ids}, weight_bits=4).model) < 1.03 * divergence(blind.model)


@pytest.mark.parametrize("last", ["fuse_attention", "rotate_stream", "scale_tokens"])
def test_the_rewrites_keep_the_function_on_a_padded_batch_and_its_cache(folder, last):
    pipeline = qc.default_pipeline()
    changed = qc.run_passes(pipeline[: pipeline.index(last) + 1], folder / "model.onnx", folder / "text.txt")
    assert [ops(changed)[op] for op in ("Attention", "RotaryEmbedding", "RMSNormalization", "Softmax")] == [2, 4, 5, 0]
    ids, mask = written()[:3, :12], (np.arange(12) >= np.array([[0], [3], [5]])).astype(np.int64)
    loops = Loop(decoder()), Loop(changed)
    for start, end in ((0, 8), (8, 11), (11, 12)):
        want, got = (loop(ids[:, start:end], mask[:, :end])[mask[:, start:end] > 0] for loop in loops)
        assert sqnr(want, got) > 90
    assert sqnr(loops[0].cache[-1][0], loops[1].cache[-1][0]) > 90


def test_a_stream_that_cannot_be_rotated_gets_weights_alone():
    result = qc.quantize(decoder(extra=" changed = Relu(h1) "), {"input_ids": written()})
    assert "float activations" in result.report.form and "rotated" not in result.report.form
    assert any(event.stage == "rotate_stream" and event.kind == "declined" for event in result.report.events)
    assert result.report.agreement > 95


def test_the_runtimes_fused_attention_is_kept_and_its_layers_are_fitted(default):
    result = qc.quantize(decoder(is_fused=True), {"input_ids": written()})
    assert ops(result.model)["GroupQueryAttention"] == 2 and result.report.form == default.report.form
    assert divergence(result.model) < 0.005


def test_the_block_size_and_rules_hold(folder):
    rule = qc.Rule(select="down1", weight_bits=8)
    result = compiled(folder, weight_bits=4, block_size=32, rules=[rule])
    formats = {layer.name: layer.weights for layer in result.report.layers}
    assert formats["down1"] == "int8 (symmetric, per block of 32)"
    assert formats["down0"] == "uint4 (asymmetric, per block of 32)" and not result.report.violations


def test_samples_that_hold_the_cache_are_single_steps_as_for_any_model():
    caches = {f"past_{kind}{n}": np.zeros((8, 2, 1, 32), np.float32) for n in range(2) for kind in "kv"}
    data = {"input_ids": written()[:8, :8], "attention_mask": np.ones((8, 9), int), **caches}
    report = qc.quantize(decoder(), data | {"position_ids": np.tile(np.arange(1, 9), (8, 1))}, effort="fast").report
    assert report.form is None and len(report.outputs) == 5


def test_json_lines_and_a_tokenizer_elsewhere_give_the_same_file(folder, narrow, tmp_path):
    forms = (lambda line: line, lambda line: {"text": line}, lambda line: {"messages": [{"content": line}]})
    lines = [json.dumps(forms[n % 3](line)) for n, line in enumerate(text().splitlines())]
    (tmp_path / "text.jsonl").write_text("\ufeff" + "\r\n".join([*lines, "", ""]), encoding="utf-8")
    onnx.save(decoder(), tmp_path / "model.onnx")
    words = [tmp_path / "model.onnx", "--data", tmp_path / "text.jsonl", "--tokenizer", folder, "--weight-bits", 4]
    words += ["-o", tmp_path / "out.onnx", "--report", tmp_path / "report", "--save-config", tmp_path / "saved.toml"]
    done = CliRunner().invoke(app, ["quantize", *map(str, words)])
    assert done.exit_code == 0, done.output
    assert onnx.load(tmp_path / "out.onnx").graph == narrow.model.graph
    assert "perplexity" in (tmp_path / "report" / "index.html").read_text(encoding="utf-8")
    assert "tokenizer" in (tmp_path / "saved.toml").read_text()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n", "holds no text"),
        ("a.txt", b"w1 w2 w3", "too short: it has 3 tokens"),
        ("a.txt", b"w1 \xff", "not UTF-8"),
        ("a.jsonl", b'"w1"\n{"body": "w2"}', "line 2 of"),
    ],
)
def test_bad_text_is_refused(folder, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(qc.DataError, match=message):
        qc.quantize(folder / "model.onnx", tmp_path / name)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs the model's tokenizer"),
        ({"tokenizer": "nowhere"}, "no tokenizer at"),
        ({"tokenizer": __file__}, "is not a tokenizer"),
        ({"tokenizer": tokenizer(1000)}, "does not fit the model: it has 1,000 tokens"),
        ({"tokenizer": tokenizer(), "block_size": 48}, "no blocks of 48"),
        ({"tokenizer": tokenizer(), "min_sqnr": 30}, "a quality floor does not work"),
        ({"tokenizer": tokenizer(), "target": "litert-micro"}, "cache grows"),
        ({"tokenizer": tokenizer(), "state": {"logits": "past_k0"}}, "cannot be fed into|for each token"),
    ],
)
def test_options_that_cannot_hold_are_refused(folder, options, message):
    with pytest.raises(qc.QCompilerError, match=message):
        qc.quantize(decoder(), folder / "text.txt", **options)


def test_text_that_the_model_cannot_read_is_no_good_verdict():
    ids = np.random.default_rng(0).integers(VOCABULARY, size=(4, 256))
    report = qc.quantize(decoder(), {"input_ids": ids}, activation_bits="float").report
    assert report.verdict.level != "good" and any("only guessing" in each for each in report.warnings)


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("g (float[N,8] x) => (float[N,8] y) { y = Relu(x) }", "no input 'input_ids'"),
        ("g (int64[1,8] input_ids) => (float[1,8,256] logits) { logits = Gather(w, input_ids) }", "fixed shape"),
        (
            """g (int64[B,S] input_ids) => (float[B,S,256] logits) {
                e = Gather(w, input_ids)  mean = ReduceMean<axes=[1]>(e)  logits = Add(e, mean) }""",
            "looks ahead",
        ),
    ],
)
def test_text_for_a_model_that_is_no_decoder_is_refused(folder, graph, message):
    with pytest.raises(qc.ModelError, match=message):
        qc.quantize(model(graph, w=(256, 256)), folder / "text.txt", tokenizer=folder)


def test_small_value_layers_get_eight_bits_and_a_truer_cache(folder):
    pipeline = qc.default_pipeline(weight_bits=4)
    pipeline[pipeline.index("widen_values")] = WidenValues(most=0.1)
    options = {
        "weight_bits": 4,
        "rules": [qc.Rule(select="h0", weight_bits=8)],
    }  # or the table's noise would hide theirs
    result, narrow = compiled(folder, pipeline=pipeline, **options), compiled(folder, **options)
    assert [layer.name for layer in result.report.layers if (layer.weights or "").startswith("int8")] == ["v0", "v1"]
    want, wide, plain = loops = [Loop(each) for each in (decoder(), result.model, narrow.model)]
    for loop in loops:
        loop(written()[:4])
    assert sqnr(want.cache[1], wide.cache[1]) > sqnr(want.cache[1], plain.cache[1]) + 10


def test_an_input_that_one_scale_would_ruin_stays_in_float():
    source = decoder()
    for tensor in source.graph.initializer:  # one value is loud, and the layer that reads it all but ignores it
        if tensor.name in ("wv1", "wo1"):
            gain, values = np.where(np.arange(64) == 0, 300, 1).astype(np.float32), onnx.numpy_helper.to_array(tensor)
            undo = np.repeat(gain.reshape(2, 32), 2, 0).reshape(-1, 1)
            tensor.raw_data = (values * gain if tensor.name == "wv1" else values / undo).tobytes()
    result = qc.quantize(source, {"input_ids": written()})
    spared = [event.subject for event in result.report.events if "stays in float" in event.text]
    assert len(spared) == 1 and "attended" in spared[0] and not result.report.violations


def test_a_loud_constant_before_the_output_layer_is_taken_out():
    source = decoder()
    source.graph.node[-1].input[0] = "shifted"
    source.graph.node.insert(len(source.graph.node) - 1, onnx.helper.make_node("Add", ["final", "shift"], ["shifted"]))
    table = onnx.numpy_helper.to_array(source.graph.initializer[0])
    shift = 20 * np.linalg.lstsq(table, np.ones(VOCABULARY))[0]
    source.graph.initializer.append(onnx.numpy_helper.from_array(shift.astype(np.float32), "shift"))
    centred, plain = (qc.quantize(source, passes={"centre_logits": on}).model for on in (True, False))
    want, *got = (Loop(each)(written()[:1]) for each in (source, centred, plain))
    assert sqnr(want, got[0]) > sqnr(want, got[1]) + 3
