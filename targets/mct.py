"""Reading a target platform JSON of Sony's Model Compression Toolkit (MCT), schema 1 or 2, as a descriptor.

Whatever has no counterpart goes into the descriptor's notes, which every report repeats.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from qcompiler import documents
from qcompiler.documents import Many, word
from qcompiler.errors import ConfigError
from qcompiler.ir.ops import OPS, Op
from qcompiler.targets.mct_operators import ABSORBED, OPERATORS

Table = dict[str, Any]

_SCHEMAS = (1, 2)
# MCT writes its enums as numbers, in this order.
_METHODS = {
    "power_of_two": "power_of_two",
    "lut_pot_quantizer": "power_of_two",
    "symmetric": "symmetric",
    "uniform": "uniform",
    "lut_sym_quantizer": "symmetric",
}
_SIGNS = ("auto", "signed", "unsigned")
_WEIGHTED = ("conv", "depthwiseconv2d", "convtranspose", "fullyconnected")
_AVERAGES = ("AveragePool", "Resize", "Min", "Max")  # their results lie within the range of their inputs


def _enum(*names: str) -> BeforeValidator:
    def read(given: Any) -> str:
        text = word(str(given)).rpartition(".")[2]
        for number, name in enumerate(names):
            if text in (str(number), name):
                return name
        raise ValueError(f"should be a number from 0 to {len(names) - 1}, or one of {', '.join(names).upper()}")

    return BeforeValidator(read)


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow", allow_inf_nan=False)


class _Attribute(_Part):
    weights_quantization_method: Annotated[str, _enum(*_METHODS)] = "power_of_two"
    weights_n_bits: int = 32
    weights_per_channel_threshold: bool = False
    enable_weights_quantization: bool = False
    lut_values_bitwidth: int | None = None


class _Config(_Part):
    default_weight_attr_config: _Attribute = _Attribute()
    attr_weights_configs_mapping: dict[str, _Attribute] = {}
    activation_quantization_method: Annotated[str, _enum(*_METHODS)]
    activation_n_bits: int
    supported_input_activation_n_bits: Many[int] = ()
    enable_activation_quantization: bool
    quantization_preserving: bool = False
    signedness: Annotated[str, _enum(*_SIGNS)] = "auto"
    fixed_scale: float | None = None
    fixed_zero_point: int | None = None
    simd_size: int | None = None


class _Options(_Part):
    quantization_configurations: tuple[_Config, ...] = Field(min_length=1)
    base_config: _Config | None = None

    @property
    def configs(self) -> list[_Config]:
        return [*([self.base_config] if self.base_config else []), *self.quantization_configurations]


class _Operators(_Part):
    """A set, or a group of them."""

    name: str | None = None
    type: str = ""
    qc_options: _Options | None = None
    operators_set: tuple[_Operators, ...] = ()


class _Fusing(_Part):
    name: str | None = None
    operator_groups: tuple[_Operators, ...] = Field(min_length=2)
    fuse_op_quantization_config: _Config | None = None


class _Platform(_Part):
    schema_version: int = 1
    name: str | None = None
    default_qco: _Options
    operator_set: tuple[_Operators, ...] | None = None
    fusing_patterns: tuple[_Fusing, ...] | None = None
    tpc_minor_version: int | None = None
    tpc_patch_version: int | None = None
    tpc_platform_type: str | None = None
    add_metadata: bool = True  # qcompiler always writes its own
    is_simd_padding: bool = False
    insert_preserving_quantizers: bool = False


def is_platform(table: Mapping[str, Any]) -> bool:
    return "default_qco" in table or "schema_version" in table


def translate(table: Mapping[str, Any], stem: str, where: str) -> Table:
    """The descriptor's table."""
    if str(version := table.get("schema_version", 1)).removesuffix(".0") not in map(str, _SCHEMAS):
        raise ConfigError(f"{where} is an MCT platform of schema {version}; this qcompiler reads schemas 1 and 2.")
    platform = documents.validate(_Platform, table, f"{where}, an MCT platform")
    return _Translation(platform).descriptor(stem)


def _key(name: str | None) -> str:
    key = str(word(name or ""))
    return f"custom_{key}" if key == "other" else key  # the name that the default's set has


class _Translation:
    def __init__(self, platform: _Platform) -> None:
        self.platform = platform
        self.formats: dict[str, Table] = {}
        self.lost: dict[str, list[str]] = defaultdict(list)  # what, and where

    def descriptor(self, stem: str) -> Table:
        platform = self.platform
        patterns = platform.fusing_patterns or ()
        fused = [each for p in patterns for group in p.operator_groups for each in group.operators_set or [group]]
        given = {_key(each.name): each for each in (*fused, *(platform.operator_set or ()))}
        for name in ("Conv", "ConvTranspose", "FullyConnected"):  # `*` would not know their weights
            given.setdefault(_key(name), _Operators(name=name))
        sets = {"other": {"ops": "*", **self.treatment("the default", "*", platform.default_qco)}}
        for key, (ops, when) in OPERATORS.items():
            if key in given:
                own = self.treatment(given[key].name or key, key, given[key].qc_options or platform.default_qco)
                sets[key] = {"ops": list(ops), **({"when": list(when)} if when else {}), **own}
        for key, each in given.items():
            if each.name and key and key not in OPERATORS and key not in ABSORBED:
                sets[key] = self.custom(each.name, each.qc_options or platform.default_qco)
            elif not key:
                self.lost["operator sets with no name are left out"].append("?")
        fusions = {f"pattern_{n}": found for n, each in enumerate(patterns, 1) if (found := self.fusion(each, sets))}
        self.lost["unknown keys are ignored"] += _unknown_keys(platform)
        notes = [f"From MCT: {what} ({', '.join(dict.fromkeys(names))})." for what, names in self.lost.items() if names]
        release = f"{platform.tpc_minor_version or 1}.{platform.tpc_patch_version or 0}"
        return {
            "name": platform.name if platform.name not in (None, "", "default_tpc") else stem,
            "version": max(platform.tpc_minor_version or 1, 1),
            "description": f"MCT's platform {platform.tpc_platform_type or stem} {release}",
            "notes": notes,
            "formats": self.formats,
            "sets": sets,
            "fusions": fusions,
        }

    def custom(self, name: str, options: _Options) -> Table:
        """MCT is told a custom set's layers with each call, and its file has only the name: the best guess at them."""
        self.lost["custom sets hold the modules or layers whose class has their name"].append(name)
        table: Table = {"module": [name], "grid": "own", **self.treatment(name, "*", options)}
        if table.get("fixed_outputs"):  # it would be given to every node inside the module
            self.lost["fixed outputs of custom sets are left out"].append(name)
        if any("kernel_attr" in config.attr_weights_configs_mapping for config in options.configs):
            table |= self.weights(name, options.configs)
            if table["quantize"] == "none" and table["weights"]:
                table["quantize"] = "weights"
        return table | {"fixed_outputs": []}

    def treatment(self, name: str, key: str, options: _Options) -> Table:
        base, configs = options.configs[0], options.configs
        if base.enable_activation_quantization and base.activation_n_bits != 8 and len(configs) > 2:
            self.lost["the default width is 8 where it is on offer, not the base configuration's"].append(name)
        op = OPERATORS[key][0][0] if key in OPERATORS else key
        table: Table = self.placement(name, op, base)
        fixed = self.fixed_output(name, op, base)
        sources = [each for each in configs if each.enable_activation_quantization]
        if table["quantize"] != "none":
            found = [self.activation(name, each, fixed) for each in sources or self.platform.default_qco.configs]
            table["activations"] = list(dict.fromkeys(filter(None, found)))
            if not table["activations"]:
                table = {"quantize": "none"}
            elif widths := [bits for bits in base.supported_input_activation_n_bits if 2 <= bits <= 16]:
                table["input_bits"] = widths
        if fixed and table["quantize"] == "both":
            table["fixed_outputs"] = [{key: item for key, item in fixed.items() if key != "signed"}]
        if key in _WEIGHTED:
            table |= self.weights(name, configs)
            if table["quantize"] == "none" and table["weights"]:
                table["quantize"] = "weights"
        elif constants := self.constants(name, configs):
            table["constants"] = constants
        return table

    def placement(self, name: str, op: str, base: _Config) -> Table:
        """In MCT an op quantizes its output, keeps its input's grid, or does neither."""
        moves = OPS.get(op, Op()).keeps_grid
        if not base.enable_activation_quantization and not base.quantization_preserving:
            return {"quantize": "through" if moves else "none"}
        if not base.quantization_preserving:
            return {"quantize": "both"}
        if moves and not base.enable_activation_quantization and not self.platform.insert_preserving_quantizers:
            return {"quantize": "through"}
        if moves or op in _AVERAGES:
            return {"quantize": "both", "grid": "same"}
        if not base.enable_activation_quantization:
            return {"quantize": "none"}
        self.lost["ops whose results leave their input's range get a grid of their own"].append(name)
        return {"quantize": "both"}

    def fixed_output(self, name: str, op: str, base: _Config) -> Table | None:
        if base.fixed_scale is None:
            return None
        bits, zero_point = base.activation_n_bits, base.fixed_zero_point or 0
        low, high = OPS.get(op, Op()).bounds
        signed = zero_point < 0 or base.signedness == "signed" or (base.signedness == "auto" and _is_signed(base, low))
        bottom = -(2 ** (bits - 1)) if signed else 0
        ends = [(end - zero_point) * base.fixed_scale for end in (bottom, bottom + 2**bits)]
        if (-1e30 < low < ends[0]) or (ends[1] < high < 1e30) or not ends[0] <= 0 <= ends[1]:
            self.lost["fixed outputs that would cut off the op's results are left out"].append(name)
            return None
        return {"bits": bits, "scale": base.fixed_scale, "zero_point": zero_point, "signed": signed}

    def activation(self, name: str, config: _Config, fixed: Table | None) -> str | None:
        method, bits = config.activation_quantization_method, config.activation_n_bits
        table: Table = {"bits": bits, "method": _METHODS[method], "sign": config.signedness}
        if fixed and fixed["bits"] == bits:
            table |= {"method": "uniform", "sign": "signed" if fixed["signed"] else "unsigned"}
        elif method == "uniform" and config.signedness == "auto":
            table["sign"] = "unsigned"
        elif method.startswith("lut"):
            table["table_bits"] = 8
        return self.named(name, table)

    def weights(self, name: str, configs: list[_Config]) -> Table:
        found = []
        for config in configs:
            attributes = config.attr_weights_configs_mapping
            if (kernel := attributes.get("kernel_attr", config.default_weight_attr_config)).enable_weights_quantization:
                group = config.simd_size if self.platform.is_simd_padding else None
                found.append(self.weight(name, kernel, kernel.weights_per_channel_threshold, group))
            if (bias := attributes.get("bias_attr")) and bias.enable_weights_quantization:
                self.lost["biases stay in float"].append(name)
            for other in sorted(set(attributes) - {"kernel_attr", "bias_attr"}):
                self.lost["weight attributes other than the kernel stay in float"].append(f"{name}.{other}")
        if not any(found):
            self.lost["the platform gives no format for these layers' weights, so they stay in float"].append(name)
        return {"weights": list(dict.fromkeys(filter(None, found)))}

    def constants(self, name: str, configs: list[_Config]) -> list[str]:
        found = []
        for config in configs:
            attribute = config.attr_weights_configs_mapping.get("pos_attr", config.default_weight_attr_config)
            if attribute.enable_weights_quantization:
                if attribute.weights_per_channel_threshold:
                    self.lost["constant operands get one scale, not one per channel"].append(name)
                found.append(self.weight(name, attribute, False, None))
        return list(dict.fromkeys(filter(None, found)))

    def weight(self, name: str, attribute: _Attribute, per_channel: bool, group: int | None) -> str | None:
        method, bits = attribute.weights_quantization_method, attribute.weights_n_bits
        table: Table = {
            "bits": bits,
            "method": _METHODS[method],
            "sign": "unsigned" if method == "uniform" else "signed",
        }
        table |= {"granularity": "channel"} if per_channel else {}
        table |= {"channel_group": group} if group else {}
        if method.startswith("lut"):
            table["table_bits"] = attribute.lut_values_bitwidth or 8
        if bits <= 4:
            table |= {"storage": [2, 4, 8], "cast": not method.startswith("lut")}
        return self.named(name, table)

    def named(self, user: str, table: Table) -> str | None:
        """The name under which the format is kept, unless we have no such format."""
        if not 2 <= table["bits"] <= table.get("table_bits", 16) or table.get("table_bits", 8) > 8:
            self.lost["widths outside 2 to 16, and codebooks over 8 bits, are left out"].append(user)
            return None
        if known := next((name for name, other in self.formats.items() if other == table), None):
            return known
        parts = [
            table["method"],
            table["bits"],
            table["sign"],
            table.get("granularity"),
            "table_bits" in table and "lut",
        ]
        name = "_".join(str(part) for part in parts if part)
        name = name if name not in self.formats else f"{name}_{len(self.formats)}"
        self.formats[name] = table
        return name

    def fusion(self, fusing: _Fusing, sets: Mapping[str, Table]) -> Table | None:
        groups = [[each.name or "?" for each in group.operators_set or [group]] for group in fusing.operator_groups]
        label = " → ".join("/".join(group) for group in groups)
        # A bias and a BatchNorm that follow a layer are part of it by the time that patterns are matched.
        after_layer = all(_key(name) in _WEIGHTED for name in groups[0])
        folded = {*ABSORBED, *(["batchnorm"] if after_layer else [])}
        steps = [group for n, group in enumerate(groups) if not n or not all(_key(name) in folded for name in group)]
        pattern = [[_key(name) for name in group if _key(name) in sets] for group in steps]
        if not all(pattern):
            self.lost["fusing patterns with a step that no node stands for are left out"].append(label)
        if not all(pattern) or len(pattern) < 2:
            return None
        inside = fusing.fuse_op_quantization_config
        if not inside or not inside.enable_activation_quantization:
            return {"pattern": pattern}
        if inside.fixed_scale is not None:
            self.lost["fixed scales inside a pattern are left out"].append(label)
        # A chain that is one kernel has the weights of its first op only.
        has_later_layer = any(sets[name].get("weights") for step in pattern[1:] for name in step)
        if not has_later_layer and (format := self.activation(label, inside, None)):
            return {"pattern": pattern, "inside": [format]}
        self.lost["tensors inside these patterns take their own set's format"].append(label)
        return {"pattern": pattern, "quantize_inside": True}


def _is_signed(config: _Config, lowest: float) -> bool:
    """A zero point that a signed type cannot hold is of an unsigned one."""
    return lowest < 0 and (config.fixed_zero_point or 0) < 2 ** (config.activation_n_bits - 1)


def _unknown_keys(part: object) -> list[str]:
    if isinstance(part, BaseModel):
        return [*(part.model_extra or {}), *_unknown_keys(tuple(vars(part).values()))]
    items = part.values() if isinstance(part, dict) else part if isinstance(part, tuple) else ()
    return [key for item in items for key in _unknown_keys(item)]
