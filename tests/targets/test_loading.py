import json
import tomllib
from pathlib import Path

import jsonschema
import pytest

import qcompiler as qc
from qcompiler.targets import schema
from qcompiler.targets.conformance import RULES
from qcompiler.targets.predicates import PREDICATES
from qcompiler.targets.publishing import as_toml, json_schema
from tests.targets.networks import compiled, descriptor, gated, residual

FROZEN = Path(__file__).parent / "fixtures" / "format_1.toml"
SHIPPED = Path(schema.__file__).parent


def test_format_version_1_is_still_read():
    target = qc.targets.load(FROZEN)
    assert (target.name, target.version, target.runtime.max_opset) == ("frozen", 3, 21)
    assert [(each.bits, each.storage_bits, each.channel_group) for each in target.offered(("weight",))] == [
        (8, 8, 16),
        (4, 4, 32),
    ]
    report = compiled(residual(), FROZEN).report
    assert report.violations == () and report.sqnr_db > 25
    assert "Flash it with care." in report.notes


@pytest.mark.parametrize("name", [*qc.targets.names(), FROZEN])
def test_a_printed_descriptor_loads_as_the_same_target(name, tmp_path):
    target = qc.targets.load(name)
    again = qc.targets.load(descriptor(tmp_path, as_toml(target)))
    assert again.model_dump() == target.model_dump()
    assert [again.treatment(key) for key in again.sets] == [target.treatment(key) for key in target.sets]


def test_the_published_schema_is_current():
    """To renew it: qcompiler targets --schema > targets/schema.json"""
    assert json.loads((SHIPPED / "schema.json").read_text(encoding="utf-8")) == json.loads(json_schema())


def test_the_schema_takes_descriptors_as_they_are_written():
    validator = jsonschema.Draft202012Validator(json.loads(json_schema()))
    for path in [*SHIPPED.glob("*.toml"), FROZEN]:
        validator.validate(tomllib.loads(path.read_text(encoding="utf-8")))
    assert validator.is_valid({"extends": "litert", "sets": {"unit": False, "conv": {"bias": "float"}}})
    assert validator.is_valid({"sets": {"head": {"scope": "head"}, "gates": {"module": ["Gate"]}}})
    for wrong in ({"sets": {"conv": {"bias": "float"}}}, {"formats": {"a": {"bits": 17}}}, {"runtme": {}}):
        assert not validator.is_valid(wrong)


def test_extends_merges_tables_and_follows_files(tmp_path):
    (tmp_path / "base.json").write_text('{"extends": "ort-vnni", "fusions": {"clamped": false}}')
    target = qc.targets.load(descriptor(tmp_path, 'extends = "base.json"\nformats.weight.bits = 8'))
    assert (target.name, target.fusions, target.runtime.wide_sums) == ("npu", {}, True)
    assert (target.formats["weight"].bits, target.formats["weight"].limit) == ((8,), 127)


def test_a_file_is_read_however_it_was_saved(tmp_path):
    text = 'Extends = "LiteRT"\r\n[Formats.Weight]\r\nBits = "4"\r\nMethod = "Power-Of-Two"\r\n'
    (path := tmp_path / "NPU.TOML").write_bytes(text.encode("utf-8-sig"))
    weight = qc.targets.load(path).formats["weight"]
    assert (weight.bits, weight.method, weight.narrow) == ((4,), "power_of_two", True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("formats.weight.bitz = 4", "unknown key 'formats.weight.bitz'. Did you mean 'bits'"),
        ("formats.weight.bits = 17", r"'formats.weight.bits\[0\]'"),
        ("formats.weight.channel_group = [8, 16]", "one for each of the 1 widths"),
        ('sets.conv.ops = "Convv"', "not an ONNX op. Did you mean 'Conv'"),
        ('sets.conv.weights = "wieght"', "'sets.conv.weights': no format 'wieght'. Did you mean 'weight'"),
        ('sets.conv.when = "deepwise"', "Did you mean 'depthwise'"),
        ('fusions.f.pattern = ["conv", "clmp"]', "no set 'clmp'"),
        ("sets.unit.fixed_outputs = { scale = 1, zero_point = 200 }", "'sets.unit.fixed_outputs' fit no 8-bit"),
        ("runtime = { min_opset = 19, max_opset = 17 }", "max_opset is under min_opset"),
        ("format_version = 2", "Upgrade"),
    ],
)
def test_a_wrong_descriptor_names_the_key(tmp_path, text, message):
    with pytest.raises(qc.ConfigError, match=message):
        qc.targets.load(descriptor(tmp_path, f'extends = "litert"\n{text}'))


def test_unknown_names_and_loops(tmp_path):
    with pytest.raises(qc.ConfigError, match="Did you mean 'tensorrt'"):
        qc.targets.load("tensor-rt")
    with pytest.raises(qc.ConfigError, match="extends itself"):
        qc.targets.load(descriptor(tmp_path, 'extends = "npu.toml"'))


def test_the_manuals_example_compiles_and_its_reference_is_whole(tmp_path):
    manual = (Path(__file__).parents[2] / "docs" / "targets.md").read_text(encoding="utf-8")
    example = descriptor(tmp_path, manual.split("```toml")[1].split("```")[0])
    assert compiled(gated(), example, weight_bits=4).report.violations == ()
    tables = (schema.Runtime, schema.Formats, schema.OpSet, schema.Fusion)
    names = [*(key for table in tables for key in table.model_fields), *PREDICATES, *RULES]
    assert [name for name in names if f"`{name}`" not in manual] == []
