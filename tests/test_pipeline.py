import re
import sys
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
import pytest

import qcompiler as qc
from qcompiler.passes import STANDARD
from qcompiler.passes.calibrate import Calibrate
from tests.graphs import assert_same_outputs, model, op_types, positive, samples
from tests.plans import activation_ranges, stored_weight

DOCS = (Path(__file__).parents[1] / "docs" / "passes.md").read_text(encoding="utf-8")
NET = model(
    """g (float[N,4,6,6] x) => (float[N,4,4,4] y) {
        c = Conv(x, w1)
        n = BatchNormalization(c, gamma, beta, beta, gamma)
        r = Relu(n)
        s = Relu(r)
        y = Conv(s, w2)
    }""",
    **{"w1": (8, 4, 3, 3), "w2": (4, 8, 1, 1), "gamma": positive(8), "beta": 8},
)
DATA = {"x": np.abs(samples(NET)["x"])}


def names(pipeline):
    return [step.name for step in pipeline]


def with_pass(step, before, **options):
    pipeline = qc.default_pipeline(**options)
    pipeline.insert(pipeline.index(before), step)
    return pipeline


@dataclass(frozen=True)
class Own(qc.Pass):
    edit: object
    runs: list = field(default_factory=list)

    def run(self, program, context):
        self.runs.append(context.log.stage)
        self.edit(program)


def pin(program):
    program.plan.slots["x"].bounds = (0.0, 8.0)


def halve_weights(program):
    conv = next(program.nodes("Conv"))
    program.set_input(conv, 1, conv.inputs[1].values / 2)


def test_prints_as_a_table():
    pipeline = qc.default_pipeline()
    line = str(pipeline).splitlines()[pipeline.index("place")]
    assert re.match(rf" ?{pipeline.index('place')}  place +Fuse by", line)
    assert len(str(pipeline).splitlines()) == len(pipeline)


def test_the_target_and_then_the_config_turn_passes_on_and_off():
    assert "shift_negative_activations" not in names(qc.default_pipeline())
    assert "shift_negative_activations" in names(qc.default_pipeline(target="imx500"))
    switches = {"shift_negative_activations": False, "collapse_linear": True, "repair": False}
    assert set(switches) & set(names(qc.default_pipeline(target="imx500", passes=switches))) == {"collapse_linear"}


@pytest.mark.parametrize(
    "switches, message",
    [({"colapse_linear": True}, "Did you mean 'collapse_linear'"), ({"calibrate": False}, "cannot be turned off")],
)
def test_refuses_a_wrong_switch(switches, message):
    with pytest.raises(qc.ConfigError, match=message):
        qc.default_pipeline(passes=switches)


def test_runs_a_part_and_dumps_each_step(tmp_path):
    pipeline = qc.default_pipeline()
    folded = qc.run_passes(pipeline[: pipeline.index("balance_channels")], NET)
    assert op_types(folded) == ["Conv", "Relu", "Relu", "Conv"]
    assert_same_outputs(NET, folded)
    result = qc.quantize(NET, DATA, dump=tmp_path / "steps")
    files = sorted((tmp_path / "steps").iterdir())
    assert [file.stem[3:] for file in files] == names(pipeline)
    quantized = ["QuantizeLinear" in op_types(onnx.load(file)) for file in files]
    assert quantized.index(True) == pipeline.index("fit_ranges")
    assert onnx.load(files[-1]).graph == result.model.graph


def test_every_cut_and_swap_is_refused_or_gives_a_good_model():
    whole, refused = qc.default_pipeline(), 0
    cuts = [whole[:i] + whole[i + 1 :] for i in range(len(whole))]
    swaps = [[*whole[:i], whole[i + 1], whole[i], *whole[i + 2 :]] for i in range(len(whole) - 1)]
    for pipeline in (*cuts, *swaps):
        try:
            assert qc.quantize(NET, DATA, pipeline=pipeline).report.outputs[0].sqnr_db > 30
        except qc.ConfigError:
            refused += 1
    assert len(swaps) < refused < len(cuts) + len(swaps)


@pytest.mark.parametrize(
    "edit, message",
    [
        (lambda p: p[: p.index("fit_ranges")], "lacks 'fit_ranges'.*use run_passes"),
        (lambda p: p[1:], "'apply_rules' needs 'canonicalize' before it"),
        (lambda p: [*p, p[p.index("fold_batch_norm")]], "'fold_batch_norm' must come before 'adopt_quantizers'"),
        (lambda p: [*p, p[p.index("place")]], "lacks 'check_rules'"),
        (lambda p: [*p, Calibrate], "list of qcompiler.Pass objects"),
        (lambda p: p[p.index("plaice") :], "no pass 'plaice'. Did you mean 'place'"),
    ],
)
def test_says_what_is_wrong_with_a_pipeline(edit, message):
    with pytest.raises(qc.ConfigError, match=message):
        qc.quantize(NET, DATA, pipeline=edit(qc.default_pipeline()))


def test_refuses_switches_that_a_given_pipeline_ignores():
    with pytest.raises(qc.ConfigError, match="'repair' off, but the pipeline that was given has it on"):
        qc.quantize(NET, DATA, pipeline=qc.default_pipeline(), passes={"repair": False})


def test_a_pass_after_place_survives_repair():
    pipeline = with_pass(step := Own(pin), "calibrate")
    result = qc.quantize(NET, DATA, pipeline=pipeline, weight_bits=2, min_sqnr=22)
    assert result.report.repairs
    assert "repair" in step.runs
    assert activation_ranges(result.model)["x"][:2] == pytest.approx((0, 8))


def test_a_pass_after_place_survives_calibration_placing_again():
    text = "g (float[N,8] x, float[N,8] z) => (float[N,4] y, float[N,4] v) { y = Gemm(x, w) e = Exp(z) v = Gemm(e, w) }"
    data = samples(before := model(text, w=(8, 4)))
    data["z"][0, 0] = 100
    after = qc.run_passes(with_pass(Own(pin), "calibrate")[:-1], before, data)
    assert activation_ranges(after) == {"x": pytest.approx((0, 8, 256))}


def test_a_pass_that_changes_the_function_must_say_so():
    with pytest.raises(qc.VerificationError, match="after the pass 'own', the float graph computes something else"):
        qc.quantize(NET, DATA, pipeline=with_pass(Own(halve_weights), "place"))

    def on_purpose(program):
        halve_weights(program)
        program.approximate = True

    assert qc.quantize(NET, DATA, pipeline=with_pass(Own(on_purpose), "place")).report.outputs[0].sqnr_db < 20


def test_a_pass_after_place_may_not_edit_the_graph():
    with pytest.raises(qc.ConfigError, match="'own' edits the graph, and so must come before 'place'"):
        qc.quantize(NET, DATA, pipeline=with_pass(Own(halve_weights), "quantize_biases"))


def test_a_pass_cannot_write_to_weights_that_the_model_shares():
    def in_place(program):
        next(program.nodes("Conv")).inputs[1].values[...] = 0

    with pytest.raises(qc.QCompilerError, match=r"'own' failed .*read-only"):
        qc.quantize(NET, DATA, pipeline=with_pass(Own(in_place), "place"))


def test_a_failure_names_its_pass():
    with pytest.raises(qc.QCompilerError, match="the pass 'own' failed with KeyError"):
        qc.quantize(NET, DATA, pipeline=with_pass(Own(pin), "place"))


def install(folder, monkeypatch, groups):
    (info := folder / "acme_chip-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme-chip\nVersion: 1.0\n")
    sections = (f"[{group}]\n" + "".join(f"{k} = {v}\n" for k, v in table.items()) for group, table in groups.items())
    (info / "entry_points.txt").write_text("".join(sections))
    monkeypatch.syspath_prepend(folder)


def test_the_examples_in_the_docs(tmp_path, monkeypatch):
    for name, text in re.findall(r"```\w+\n# file: (\S+)\n(.*?)```", DOCS, re.DOTALL):
        (tmp_path / name).write_text(text)
    install(tmp_path, monkeypatch, tomllib.loads((tmp_path / "pyproject.toml").read_text())["project"]["entry-points"])
    monkeypatch.chdir(tmp_path)
    scope = {"model": NET, "data": DATA}
    try:
        for code in re.findall(r"```python\n(?!# file)(.*?)```", DOCS, re.DOTALL):
            exec(code, scope)
        assert "merge_relus" not in names(qc.default_pipeline())
    finally:
        sys.modules.pop("acme_chip", None)
    assert (tmp_path / "steps" / "01_canonicalize.onnx").exists()
    after = scope["result"].model
    assert scope["result"].report.target == "acme"
    assert op_types(after).count("Relu") == 1
    assert activation_ranges(after)["x"][:2] == (0, 255 / 64)
    assert 16 <= np.abs(stored_weight(after, "c")).max() <= 32


@pytest.mark.parametrize("entry, message", [("no_such_module:Pass", "No module"), ("builtins:dict", "not a subclass")])
def test_a_broken_registered_pass_matters_only_when_it_is_on(tmp_path, monkeypatch, entry, message):
    install(tmp_path, monkeypatch, {"qcompiler.passes": {"broken": entry}})
    assert "broken" not in names(qc.default_pipeline())
    with pytest.raises(qc.ConfigError, match=f"'broken' cannot be used: .*{message}"):
        qc.default_pipeline(passes={"broken": True})


def test_the_docs_name_every_pass_and_only_public_names_that_exist():
    for step in STANDARD:
        assert f"| `{step.name}` |" in DOCS
    for owner, name in re.findall(r"`(program|context)\.(\w+)", DOCS):
        public = qc.Program if owner == "program" else qc.Context
        assert hasattr(public, name) or name in public.__dataclass_fields__
