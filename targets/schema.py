"""The target descriptor: what a runtime accepts."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Annotated, Literal, Self

import onnx.defs
from pydantic import AfterValidator, Field, model_validator

from qcompiler.documents import Document, Many, Word
from qcompiler.errors import suggestion
from qcompiler.ir.opsets import opset_for
from qcompiler.ir.quantizer import Format, Granularity
from qcompiler.targets.predicates import PREDICATES

FORMAT_VERSION = 1

Width = Annotated[int, Field(ge=2, le=16)]
Name = Annotated[str, Word]
Method = Literal["uniform", "symmetric", "power_of_two"]
Engine = Literal["onnxruntime", "litert", "litert_micro", "openvino", "qnn", "other"]


@functools.cache
def _onnx_ops() -> dict[str, str]:
    return {schema.name.lower(): schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}


def _op_type(text: str) -> str:
    """An ONNX op in any letter case, an op of another domain as `domain.Op`, or `*`."""
    known = _onnx_ops()
    if text == "*" or "." in text:
        return text
    if text.strip().lower() not in known:
        raise ValueError(f"'{text}' is not an ONNX op.{suggestion(text, known.values())}")
    return known[text.strip().lower()]


def _predicate(text: str) -> str:
    if text.removeprefix("not_") not in PREDICATES:
        raise ValueError(f"no such predicate.{suggestion(text, PREDICATES) or ' They are ' + ', '.join(PREDICATES)}")
    return text


def _class_name(text: str) -> str:
    """Models record a class without its package, so `torch.nn.SiLU` is `SiLU`."""
    if not (name := text.rpartition(".")[2].strip()):
        raise ValueError("should be the name of a PyTorch module's or Keras layer's class, such as Conv2d")
    return name


OpType = Annotated[str, AfterValidator(_op_type)]
Predicate = Annotated[Name, AfterValidator(_predicate)]
ClassName = Annotated[str, AfterValidator(_class_name)]


class Formats(Document):
    """Grids that differ in width only."""

    bits: Many[Width] = Field(min_length=1)
    """The widths on offer."""
    method: Annotated[Method, Word] = "symmetric"
    """`uniform` has a zero point; `symmetric` has none; `power_of_two` is symmetric with such a scale."""
    sign: Annotated[Literal["signed", "unsigned", "auto"], Word] = "signed"
    """`auto` is unsigned where the data is never negative."""
    granularity: Annotated[Granularity, Word] = "tensor"
    """What has a scale of its own."""
    block_size: int = Field(0, ge=0)
    """The weights in a block, along the input axis."""
    other_block_sizes: Many[Annotated[int, Field(ge=2)]] = ()
    """Those that the option `block_size` may choose in its place."""
    whole_rows: bool = False
    """A block may also be a whole row, as in a table that is tied to a layer with a scale for each channel."""
    narrow: bool = False
    """The lowest signed integer is not used."""
    limit: int | None = Field(None, ge=1)
    """The largest magnitude of an integer."""
    min_range: float = Field(0.0, ge=0)
    """The least real range that a grid spans."""
    table_bits: Width | None = None
    """Makes it a codebook: `bits` index a table of integers of this width."""
    storage: Many[Annotated[int, Field(ge=2, le=16)]] = (8, 16)
    """The widths of the ONNX types (2, 4, 8, 16) that may hold the integers. The smallest that fits is used."""
    cast: bool = False
    """Packed integers are cast to 8 bits before DequantizeLinear."""
    channel_group: Many[Annotated[int, Field(ge=1)]] = (1,)
    """A weight's output channels are stored in whole groups of this many: one number, or one for each of `bits`."""
    on_request: bool = False
    """For activations: it is used where an option or a rule names its width, and no repair turns to it unasked."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.granularity == "block") != (self.block_size > 0):
            raise ValueError('block_size goes with granularity = "block", and only with it')
        if (self.other_block_sizes or self.whole_rows) and not self.block_size:
            raise ValueError("other_block_sizes and whole_rows need a block_size")
        if not set(self.storage) <= {2, 4, 8, 16} or max(self.storage, default=0) < max(self.bits):
            raise ValueError(f"storage takes 2, 4, 8 and 16, and needs one that holds {max(self.bits)} bits")
        if self.table_bits and (self.method == "uniform" or not max(self.bits) <= self.table_bits <= 8):
            raise ValueError("a codebook is symmetric or power_of_two, with table_bits from its widest bits up to 8")
        if len(self.channel_group) not in (1, len(self.bits)):
            raise ValueError(f"channel_group takes one number, or one for each of the {len(self.bits)} widths in bits")
        return self

    def expand(self, max_opset: int | None = None, block_size: int | None = None) -> list[Format]:
        """A format for each width, in the smallest storage that the opset has a type for."""
        found, size = [], block_size if block_size and block_size in self.other_block_sizes else self.block_size
        for format in (replace(each, block_size=size) for each in self._unstored()):
            stored = (replace(format, storage_bits=width) for width in sorted(self.storage) if width >= format.bits)
            found += [each for each in stored if opset_for(each) <= (max_opset or math.inf)][:1]
        return found

    def _unstored(self) -> list[Format]:
        groups = self.channel_group * len(self.bits)
        return [
            Format(
                bits=bits,
                signed={"signed": True, "unsigned": False, "auto": None}[self.sign],
                symmetric=self.method != "uniform",
                power_of_two=self.method == "power_of_two",
                granularity=self.granularity,
                block_size=self.block_size,
                narrow=self.narrow,
                limit=self.limit,
                min_range=self.min_range,
                table_bits=self.table_bits,
                cast=self.cast,
                channel_group=group,
            )
            for bits, group in zip(self.bits, groups, strict=False)
        ]


class FixedOutput(Document):
    """The parameters that a kernel's output has at one width."""

    bits: Width = 8
    scale: float = Field(gt=0)
    zero_point: int = 0

    def is_among(self, offered: tuple[Format, ...]) -> bool:
        """Whether the preferred format of its width has such a grid."""
        if (format := next((each for each in offered if each.bits == self.bits), None)) is None:
            return False
        signs = (True, False) if format.signed is None else (format.signed,)
        ends = [end for signed in signs for end in format.levels(signed)]
        shifts = not format.power_of_two or math.log2(self.scale).is_integer()
        return shifts and min(ends) <= self.zero_point <= max(ends) and not (format.symmetric and self.zero_point)


class Treatment(Document):
    """How the nodes of a set are quantized. A list of formats names tables under `formats`, the preferred first."""

    quantize: Annotated[Literal["both", "inputs", "outputs", "between", "through", "weights", "none"], Word] = "both"
    """Which activations are quantized. `between`: both, where the ops before and after are integer too. `through`:
    none, and quantized values pass through unchanged. `weights`: none, but the weights are. `none`: nothing."""
    grid: Annotated[Literal["own", "same", "same_inputs"], Word] = "own"
    """`same`: inputs and outputs share one quantizer. `same_inputs`: the inputs do."""
    activations: Many[Name] = ()
    """The formats of activations."""
    second_operand: Many[Name] = ()
    """The formats of the op's second activation, where they differ."""
    input_bits: Many[Width] = ()
    """The activation widths that the op accepts. Empty accepts any."""
    weights: Many[Name] = ()
    """The formats of weights. Empty leaves them in float."""
    weight_only: Many[Name] = ()
    """The formats preferred for weights when all activations stay in float."""
    decoder_weights: Many[Name] = ()
    """The formats preferred to those, in a decoder."""
    adopted_weights: Many[Name] = ()
    """More formats for weights that a model came with. Signed ones that fit only these are stored as unsigned."""
    constants: Many[Name] = ()
    """The formats of other constant operands. Empty leaves them in float."""
    parameters: Many[Name] = ()
    """The formats of a norm's gain, a PRelu's slope or a Pow's exponent. Empty leaves them in float."""
    bias: Annotated[Literal["int32", "float"], Word] = "float"
    """`int32` has the scale of the input times that of the weight; beside a norm's gain, any scale."""
    dynamic: bool = False
    """The input's scale may be computed at run time."""
    fixed_outputs: Many[FixedOutput] = ()
    """The output parameters that the kernel dictates, for each width."""

    @property
    def alone(self) -> tuple[str, ...]:
        """The formats that are only for weights beside a float input."""
        return *self.weight_only, *self.decoder_weights


class OpSet(Treatment):
    """Nodes chosen by op type, origin and predicates. What it leaves out comes from `defaults`.

    A set with a `module` or a `scope` is laid over the set that a node would be in without it.
    """

    ops: Many[OpType] = ()
    """ONNX op types; `domain.Op` for other domains; `*` for every standard op that no other set holds. Beside a
    `module` or a `scope`, none stands for every op that another set holds."""
    module: Many[ClassName] = ()
    """Classes of PyTorch modules or Keras layers. The node must come from one, or from a module inside one."""
    scope: Many[Annotated[str, Field(min_length=1)]] = ()
    """Paths of PyTorch modules or Keras layers. The node must come from one, or from a module inside one."""
    when: Many[Predicate] = ()
    """Predicates that must all hold. `not_` in front turns one round."""

    @model_validator(mode="after")
    def _chooses(self) -> Self:
        if not self.ops and not self.by_origin:
            raise ValueError("the set holds no node: give it 'ops', 'module' or 'scope'")
        return self

    @property
    def by_origin(self) -> bool:
        return bool(self.module or self.scope)


class Fusion(Document):
    """A chain of ops that runs as one."""

    pattern: tuple[Many[Name], ...] = Field(min_length=2)
    """For each op of the chain, the sets that it may be from."""
    quantize_inside: bool = False
    """The tensors between the ops are quantized all the same, each op as its own set says."""
    inside: Many[Name] = ()
    """Formats of their own for the tensors between the ops. The chain is otherwise treated as its first set says."""


class Runtime(Document):
    """What holds for the whole model."""

    engine: Annotated[Engine, Word] = "other"
    """The runtime that results are verified on, where it is installed. `other` has exact arithmetic only."""
    wide_sums: bool = False
    """The CPU must add uint8 × int8 products without clipping (VNNI, AMX, Arm). Elsewhere, verification emulates it."""
    min_opset: int = Field(default=13, ge=13)
    """The lowest opset that it loads. Results are brought up to it."""
    max_opset: int | None = Field(default=None, ge=13)
    """The highest opset that it loads. Formats whose types need a later one are not used."""
    refused_ops: Many[OpType] = ()
    """Ops that it cannot run at all."""
    dynamic_shapes: bool = True
    """Inputs may have free dimensions. Otherwise they are fixed from the data, with a batch of one."""
    float_fallback: bool = True
    """Any op may run in float. Otherwise each must be in a set, and be quantized as its set says."""
    integers_only: bool = False
    """With no float fallback, not even shape arithmetic and attention masks may compute with floats."""
    quantizes_float_layers: bool = False
    """It quantizes by itself a float layer that stands between quantized tensors, unless kept from it."""
    mixed_widths: bool = True
    """An op may read and write integers of different widths. Otherwise a second quantizer converts the narrower."""
    gathers_integers: bool = True
    """A Gather may read an integer table. Otherwise it stands between quantizers of the table's grid."""
    clamps_in_kernels: bool = True
    """A kernel applies a fused Relu or Clip. Otherwise it is fused only where the output's grid lies within it."""
    partial_blocks: bool = True
    """A weight's last block may be short. Otherwise the weight and its input are padded with zeros."""
    any_weight_only: bool = True
    """Weights of any format may meet a float input. Otherwise only those in a set's `weight_only`."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.max_opset is not None and self.max_opset < self.min_opset:
            raise ValueError("max_opset is under min_opset")
        if self.integers_only and self.float_fallback:
            raise ValueError("integers_only needs float_fallback = false")
        return self


class Target(Document):
    """A qcompiler target descriptor."""

    format_version: int = Field(FORMAT_VERSION, ge=1, le=FORMAT_VERSION)
    """The version of this schema."""
    name: str = Field(min_length=1)
    version: int = Field(1, ge=1)
    """The revision of this descriptor, written into each model made with it."""
    description: str = ""
    sources: Many[str] = ()
    """The documents that it was written from."""
    notes: Many[str] = ()
    """What its users should know. Every report repeats it."""
    extends: str | None = None
    """A target's name or a file, whose tables this one is merged over."""
    passes: Many[Name] = ()
    """The optional passes that are on by default."""
    runtime: Runtime = Runtime()
    formats: dict[Name, Formats] = Field(default_factory=dict)
    defaults: Treatment = Treatment()
    sets: dict[Name, OpSet] = Field(default_factory=dict)
    """A node belongs to the matching set with the most predicates; among equals, to the last. Sets with a `module` or
    a `scope` are laid over that one, in the same order."""
    fusions: dict[Name, Fusion] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _names_resolve(self) -> Self:
        for key, treatment in {"defaults": self.defaults, **{f"sets.{k}": s for k, s in self.sets.items()}}.items():
            of_weights = ("weights", "weight_only", "decoder_weights", "adopted_weights")
            for field in ("activations", "second_operand", *of_weights, "constants", "parameters"):
                self._check_formats(f"{key}.{field}", getattr(treatment, field), per_tensor=field not in of_weights)
        for key, fusion in self.fusions.items():
            self._check_formats(f"fusions.{key}.inside", fusion.inside, per_tensor=True)
            if fusion.inside and not self.offered(fusion.inside):
                raise ValueError(f"'fusions.{key}.inside': its formats need a later opset than max_opset")
            for name in (name for step in fusion.pattern for name in step if name not in self.sets):
                raise ValueError(f"'fusions.{key}.pattern': no set '{name}'.{suggestion(name, self.sets)}")
        for key, own in self.sets.items():
            if not own.ops and own.model_fields_set.isdisjoint(("quantize", "activations", "fixed_outputs")):
                continue  # those come from the set under it
            treatment = self.treatment(key)
            offered = self.offered(treatment.activations)
            if treatment.quantize in ("both", "inputs", "outputs", "between") and not offered:
                raise ValueError(f"'sets.{key}' quantizes activations: name their formats in 'activations'")
            for fixed in treatment.fixed_outputs:
                if not fixed.is_among(offered):
                    raise ValueError(f"'sets.{key}.fixed_outputs' fit no {fixed.bits}-bit format of its activations")
        return self

    def _check_formats(self, key: str, names: tuple[str, ...], per_tensor: bool) -> None:
        for name in names:
            if name not in self.formats:
                raise ValueError(f"'{key}': no format '{name}'.{suggestion(name, self.formats)}")
            if per_tensor and self.formats[name].granularity != "tensor":
                raise ValueError(f"'{key}': the format '{name}' must be per tensor")

    def treatment(self, name: str) -> OpSet:
        """The set, completed from `defaults`."""
        own = self.sets[name]
        inherited = self.defaults.model_fields_set - own.model_fields_set
        return own.model_copy(update={key: getattr(self.defaults, key) for key in inherited})

    def overlaid(self, under: OpSet, name: str) -> OpSet:
        """`under`, with what the set of that name says itself. A fixed output goes with the format that had it."""
        own = self.sets[name]
        said = {key: getattr(own, key) for key in own.model_fields_set & Treatment.model_fields.keys()}
        said["activations"] = said.get("activations") or under.activations or self.treatment(name).activations
        offered = self.offered(said["activations"])
        said["fixed_outputs"] = tuple(f for f in said.get("fixed_outputs", under.fixed_outputs) if f.is_among(offered))
        return under.model_copy(update=said)

    def offered(self, names: tuple[str, ...], block_size: int | None = None) -> tuple[Format, ...]:
        opset = self.runtime.max_opset
        return tuple(format for name in names for format in _expanded(self.formats[name], opset, block_size))


_expanded = functools.lru_cache(maxsize=256)(Formats.expand)  # placing asks once for each tensor
