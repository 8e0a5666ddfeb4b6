"""Verdicts and warnings come from real runs, and every text that their pages offer for pasting is run."""

import html
import json
import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import qcompiler as qc
from qcompiler.cli import app
from qcompiler.job.verification import Verified
from qcompiler.report.advice import Situation, advised, runnable
from qcompiler.report.records import Paged
from qcompiler.report.run import Run
from tests.graphs import model, samples
from tests.networks import branches, residual

GIVEN = "'my model.onnx' --data data.npz"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def prepare(proto, count=160):
    onnx.save(proto, "my model.onnx")
    np.savez("data.npz", **samples(proto, count))


def call(line):
    words = shlex.split(line)
    done = CliRunner().invoke(app, words[1:])
    assert words[0] == "qcompiler" and done.exit_code == 0, f"{line}\n{done.output}"
    return done.stdout


class Page:
    def __init__(self, line):
        self.line, self.summary = line, call(f"{line} --report report")
        self.record = json.loads(Path("report/report.json").read_text())
        self.text = Path("report/index.html").read_text(encoding="utf-8").partition("</main>")[0]
        self.pastes = list(dict.fromkeys(map(html.unescape, re.findall(r"<pre>(.*?)</pre>", self.text, re.DOTALL))))

    def paste(self, words):
        """That of the first warning or step with these words."""
        found = re.search(rf"{words}(?:(?!</div>).)*</div><pre>(.*?)</pre>", self.text, re.DOTALL)
        return found and html.unescape(found[1])

    def try_all(self, compile=None):
        for text in self.pastes:
            if text.startswith("[[rules]]"):
                Path("pasted.toml").write_text(text)
                text = f"{compile or self.line} --config pasted.toml"
            call(text)

    def assert_opens_on_its_verdict(self, level):
        verdict = self.record["verdict"]
        assert verdict["level"] == level and f"{level.upper()}." in self.summary
        shown = html.unescape(re.sub(r"<[^>]*>", "", self.text.partition("<h1")[2].partition(">")[2]))
        opening = f"{level.capitalize()} {verdict['reason']} Next{verdict['step']}".replace("`", "")
        assert " ".join(shown.split()).startswith(opening)
        assert shown.count("far from the") <= 1 + len(self.record.get("points", ())) and "`" not in shown


def test_quantize_and_compare_offer_steps_that_mend_a_poor_result():
    prepare(branches())
    page = Page(f"qcompiler quantize {GIVEN} -o out.onnx --weight-bits 2 --effort fast")
    page.assert_opens_on_its_verdict("poor")
    compared = Page("qcompiler compare 'my model.onnx' out.onnx --data data.npz")
    compared.assert_opens_on_its_verdict("poor")
    for each in (compared, page):
        assert "GOOD." in call(each.paste("Next"))
        each.try_all(page.line)


def test_the_rule_of_the_first_finding_wins_back_accuracy():
    prepare(branches())
    first = Page(f"qcompiler quantize {GIVEN} -o out.onnx --weight-bits 4")
    finding = first.record["comparison"]["findings"][0]
    assert finding["layer"] == "layer1" and finding["paste"] in first.pastes
    Path("fix.toml").write_text(finding["paste"])
    second = Page(f"{first.line} --config fix.toml")
    assert second.record["outputs"][0]["sqnr_db"] > first.record["outputs"][0]["sqnr_db"] + 6
    assert second.pastes[-1].endswith("--config fix.toml")


def test_each_point_of_a_sweep_gives_the_command_that_makes_it():
    prepare(branches())
    Path("mine.toml").write_text('activation_search = "minmax"')
    options = "--weight-bits 2,4,8 --sensitivity measured --effort fast --config mine.toml --shape 2x32"
    page = Page(f"qcompiler sweep {GIVEN} --points 2 --models models {options}")
    page.assert_opens_on_its_verdict("good")
    page.try_all()
    for point in page.record["points"]:
        made = onnx.load(f"my model.{point['budget'].replace('=', '-')}.onnx")
        assert made.graph == onnx.load(point["file"]).graph


def test_pruning_leads_to_training_with_the_same_images_and_that_to_more():
    proto = model(
        "g (float[N,3,8,8] x) => (float[N,4,4,4] y) { c = Conv(x, w) r = Relu(c) y = Conv(r, k) }",
        w=(16, 3, 3, 3),
        k=(4, 16, 3, 3),
    )
    onnx.save(proto, "my model.onnx")
    np.savez("data.npz", x=np.random.default_rng(0).integers(0, 256, (64, 3, 8, 8), np.uint8))
    page = Page(f"qcompiler prune {GIVEN} --mean 128 --std 64 --keep macs=30% --score magnitude --no-repair -o p.onnx")
    page.assert_opens_on_its_verdict("poor")
    assert "--mean 128.0 --std 64.0" in page.paste("Next")
    page.try_all()
    trained = Page(f"{page.paste('Next')} --epochs 1")
    trained.assert_opens_on_its_verdict("poor")
    assert trained.paste("Next").endswith("--time-limit 60") and "--epochs" not in trained.paste("Next")
    call(trained.paste("Next").replace("--time-limit 60", "--time-limit 1"))


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"keep": "weights=60%"}, "Try --channel-group 16."),
        ({"keep": "weights=60%", "channel_group": 16}, "Try a limit on macs."),
        ({"keep": "macs=60%", "channel_group": 16}, "Keep less."),
        ({"keep": "macs=20%"}, "Keep less."),  # which groups of 16 would not reach
    ],
)
def test_pruning_advises_nothing_that_was_given_or_cannot_be(options, advice, monkeypatch):
    monkeypatch.setattr(Verified, "is_slower", True)
    proto = model(
        "g (float[N,64] x) => (float[N,4] y) { p = MatMul(x, w) r = Relu(p) y = MatMul(r, k) }", w=(64, 48), k=(48, 4)
    )
    report = qc.prune(proto, samples(proto), score="magnitude", **options).report
    assert f"The result is slower than the original on this CPU. {advice}" in report.warnings


def test_pruning_says_why_each_whole_layer_is_whole():
    report = qc.prune(residual(), samples(residual()), keep="weights=97%", score="magnitude").report
    whole = [layer for layer in report.layers if layer.kept == layer.channels]
    assert any(layer.group is not None for layer in whole) and len(whole) < len(report.layers)
    assert [layer for layer in report.layers if layer.reason] == whole


@pytest.mark.parametrize(
    ("text", "constants", "words"),
    [("y = Sin(x)", {}, "Nothing was quantized"), ("y = MatMul(x, w)", {"w": (2, 2)}, "no smaller")],
)
def test_the_commands_for_a_model_that_gains_nothing(text, constants, words):
    prepare(model(f"g (float[N,2] x) => (float[N,2] y) {{ {text} }}", **constants))
    page = Page(f"qcompiler quantize {GIVEN} -o out.onnx")
    assert page.paste(words)
    page.try_all()


def test_the_option_ends_its_warning():
    prepare(branches())
    Path("c.toml").write_text("[refinement]\nepochs = 1")
    again = Page(f"qcompiler quantize {GIVEN} -o out.onnx --config c.toml").paste("no effect")
    assert "no effect" not in call(again)


def test_time_limits():
    prepare(residual(), 64)
    page = Page(f"qcompiler quantize {GIVEN} -o out.onnx --effort max --time-limit 0.01")
    assert re.fullmatch(r".* --effort max --time-limit \d\d+", page.paste("no time to refine"))
    assert Page(page.paste("over its time limit")).paste("over its time limit") is None


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        (f"quantize {GIVEN} -o out.onnx --target ort-vnni", "sums_clip"),
        (f"quantize {GIVEN} -o out.onnx --target pot", "broken_rules"),
        (f"quantize {GIVEN} -o out.onnx --budget weights=100% --sensitivity measured", "slower"),
        (f"prune {GIVEN} -o out.onnx --keep macs=100% --channel-group 2 --score magnitude", "slower_pruned"),
        (f"finetune {GIVEN} -o out.onnx --teacher 'my model.onnx' --epochs 1", "training_diverges"),
    ],
)
def test_the_remedies_of_warnings_that_depend_on_the_machine_or_on_luck(line, kind):
    prepare(branches(), 32)
    run = Run.model_validate(Page(f"qcompiler {line}").record["run"])
    (advice,) = advised(Paged(warnings=["Text."], warning_kinds={"Text.": kind}), Situation(run, "pot", 999.0))
    command = runnable(advice, run).paste
    assert command.startswith("qcompiler") and advice.paste in command
    call(command)


def test_a_name_cannot_choose_the_advice():
    (advice,) = advised(Paged(warnings=["No sample gave 'Nothing was quantized' a value."]), Situation())
    assert not advice.paste
