"""Platforms in MCT's JSON form, made up for these tests."""

import json

import numpy as np
import pytest

import qcompiler as qc
from tests.targets.networks import File, branches, compiled, descriptor, modular, residual

POWER_OF_TWO, LUT_POT, SYMMETRIC, UNIFORM, LUT_SYM = range(5)


def attribute(bits=8, method=SYMMETRIC, on=True, **more):
    return {
        "weights_quantization_method": method,
        "weights_n_bits": bits,
        "weights_per_channel_threshold": True,
        "enable_weights_quantization": on,
        "lut_values_bitwidth": None,
        **more,
    }


def config(kernel=None, **more):
    return {
        "default_weight_attr_config": attribute(on=False),
        "attr_weights_configs_mapping": {"kernel_attr": kernel, "bias_attr": attribute(32, on=False)} if kernel else {},
        "activation_quantization_method": POWER_OF_TWO,
        "activation_n_bits": 8,
        "supported_input_activation_n_bits": [8],
        "enable_activation_quantization": True,
        "quantization_preserving": False,
        "signedness": 0,
        "fixed_scale": None,
        "fixed_zero_point": None,
        "simd_size": 16,
        **more,
    }


def options(*configs):
    return {"quantization_configurations": configs, "base_config": configs[0]}


def operators(name, *configs):
    return {"name": name, "qc_options": options(*configs) if configs else None, "type": "OperatorsSet"}


def pattern(*steps, **more):
    groups = [
        {"operators_set": list(map(operators, step)), "name": "_".join(step), "type": "OperatorSetGroup"}
        if isinstance(step, list)
        else operators(step)
        for step in steps
    ]
    return {"operator_groups": groups, "name": "a pattern", **more}


LAYER = [config(attribute()), config(attribute(4), simd_size=32), config(attribute(2, LUT_SYM), simd_size=64)]
PRESERVING = config(enable_activation_quantization=False, quantization_preserving=True)


def platform(folder, sets=(), patterns=(), **more):
    table = {
        "default_qco": options(config()),
        "operator_set": [
            operators("Conv", *LAYER),
            operators("FullyConnected", *LAYER),
            operators("ConvTranspose", *LAYER),
            operators("MaxPool", PRESERVING),
            *map(operators, ("ReLU", "ReLU6", "BatchNorm")),
            *sets,
        ],
        "fusing_patterns": patterns or [pattern("Conv", "BatchNorm", ["ReLU", "ReLU6"])],
        "tpc_minor_version": 2,
        "tpc_patch_version": 1,
        "tpc_platform_type": "camera",
        "add_metadata": False,
        "name": "camera_tpc",
        "is_simd_padding": True,
        "SCHEMA_VERSION": 1,
        **more,
    }
    (path := folder / "mct.json").write_text(json.dumps(table, indent=4))
    return path


@pytest.mark.parametrize("version", [1, 2, "2", 2.0])
def test_a_platform_is_a_target(tmp_path, version):
    path = platform(tmp_path, SCHEMA_VERSION=version)
    result = compiled(residual(), path, weight_bits=4)
    file = File(result.model)
    assert (result.report.target, result.report.violations, result.report.notes) == ("camera_tpc", (), ())
    assert file.integers(file.node("Conv")).dtype.name == "int4"
    assert np.log2(file.after(file.node("Relu"))[0]) % 1 == 0
    assert file.after(file.node("Conv")) is file.after(file.node("MaxPool")) is None
    assert result.report.weight_bytes == 32 * (27 + 9 + 8 + 8 + 8) // 2


def test_codebooks_and_extending(tmp_path):
    platform(tmp_path, is_simd_padding=False)
    target = qc.targets.load(descriptor(tmp_path, 'extends = "mct.json"\nruntime.dynamic_shapes = false'))
    offered = target.offered(target.sets["conv"].weights)
    assert [(each.bits, each.table_bits, each.channel_group) for each in offered] == [
        (8, None, 1),
        (4, None, 1),
        (2, 8, 1),
    ]


def test_schema_2_quantizes_inside_patterns_and_after_preserving_ops(tmp_path):
    patterns = [pattern("Conv", "ReLU", fuse_op_quantization_config=config())]
    path = platform(tmp_path, patterns=patterns, SCHEMA_VERSION=2, insert_preserving_quantizers=True)
    file = File(compiled(residual(), path).model)
    assert file.after(file.node("Conv")) is not None
    assert file.after(file.node("MaxPool")) == file.before(file.node("MaxPool"))


def test_the_inside_of_a_pattern_keeps_its_own_format(tmp_path):
    inside = config(activation_n_bits=16, activation_quantization_method=SYMMETRIC)
    patterns = [pattern("Conv", "ReLU", fuse_op_quantization_config=inside), pattern("Conv", "ReLU6")]
    result = compiled(residual(), platform(tmp_path, patterns=patterns, SCHEMA_VERSION=2))
    file = File(result.model)
    scale, zero_point = file.after(file.node("Conv"))
    assert zero_point.dtype == np.uint16 and np.log2(scale) % 1
    assert file.after(file.node("Relu"))[1].dtype == np.uint8 and file.after(file.node("Conv", 1)) is None
    assert (result.report.violations, result.report.notes) == ((), ())


@pytest.mark.parametrize(("steps", "bits"), [(("ReLU", "Conv"), 16), (("Conv", "ReLU"), 32)])
def test_an_inside_format_that_cannot_be_kept_is_said(tmp_path, steps, bits):
    patterns = [pattern(*steps, fuse_op_quantization_config=config(activation_n_bits=bits))]
    target = qc.targets.load(platform(tmp_path, patterns=patterns, SCHEMA_VERSION=2))
    assert [(each.inside, each.quantize_inside) for each in target.fusions.values()] == [((), True)]
    assert any(f"own set's format ({' → '.join(steps)})" in note for note in target.notes)


def test_fixed_outputs_are_kept_unless_they_would_cut_the_result_off(tmp_path):
    fixed = config(fixed_scale=1 / 256, fixed_zero_point=-128)
    result = compiled(branches(), platform(tmp_path, [operators("Sigmoid", fixed), operators("Tanh", fixed)]))
    file = File(result.model)
    assert file.after(file.node("Sigmoid")) == (1 / 256, -128)
    assert file.after(file.node("Tanh")) == (1 / 128, 0)
    assert result.report.violations == ()
    assert result.report.notes == ("From MCT: fixed outputs that would cut off the op's results are left out (Tanh).",)


def test_a_custom_set_holds_the_modules_of_its_name(tmp_path):
    wide = config(attribute(4), activation_n_bits=16, supported_input_activation_n_bits=[8, 16])
    sets = [operators("Head", wide), operators("Other", config(enable_activation_quantization=False))]
    result = compiled(modular(), platform(tmp_path, sets))
    file = File(result.model)
    assert [file.integers(file.node("Conv", index)).dtype.name for index in range(3)] == ["int8", "int8", "int4"]
    assert [file.after(file.node(op))[1].itemsize for op in ("Sigmoid", "Tanh")] == [1, 2]
    assert result.report.violations == ()
    assert any("class has their name (Head, Other)" in note for note in result.report.notes)


@pytest.mark.parametrize(
    ("binding", "fused"),
    [("", []), ('module = ["Sigmoid", "Squash"]', [1, 2]), ('module = []\nops = "Tanh"', [2])],
)
def test_a_custom_set_is_given_its_layers_by_extending(tmp_path, binding, fused):
    platform(tmp_path, [operators("AnyAct")], [pattern("Conv", "AnyAct")])
    file = File(compiled(modular(), descriptor(tmp_path, f'extends = "mct.json"\n[sets.AnyAct]\n{binding}')).model)
    assert [index for index in range(3) if file.after(file.node("Conv", index)) is None] == fused


def test_what_cannot_be_carried_over_is_said(tmp_path):
    odd = config(attribute(1))
    odd["attr_weights_configs_mapping"] |= {"bias_attr": attribute(16), "gamma": attribute()}
    sets = [
        operators("MyLayer", config(fixed_scale=1 / 256)),
        operators("DepthwiseConv2D", odd),
        operators("Add", config(default_weight_attr_config=attribute())),
    ]
    notes = " ".join(qc.targets.load(platform(tmp_path, sets, [pattern("Conv", "")], turbo=True)).notes)
    assert "fixed outputs of custom sets are left out (MyLayer)" in notes
    for text in ("no name", "Conv → ?", "outside 2 to 16", "biases", "DepthwiseConv2D.gamma", "(Add)", "turbo"):
        assert text in notes


def test_wrong_platforms(tmp_path):
    with pytest.raises(qc.ConfigError, match="schema 3"):
        qc.targets.load(platform(tmp_path, SCHEMA_VERSION=3))
    with pytest.raises(qc.ConfigError, match=r"default_qco.*activation_quantization_method.*from 0 to 4"):
        qc.targets.load(platform(tmp_path, default_qco=options(config(activation_quantization_method=9))))
