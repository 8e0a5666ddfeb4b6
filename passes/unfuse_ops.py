"""ONNX Runtime's optimizer hides layers in ops of its own. Written as standard ops again, they can be quantized."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper

from qcompiler.ir.expansion import Expansion
from qcompiler.ir.program import Node, Program, Tensor, given, is_float, kind, rank, value
from qcompiler.ir.serialize import infer_types
from qcompiler.job.context import Context, Pass

_NEVER = -1e9  # the score of a later position, which must be far under that of a padded one
_PARAMETERS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish", "Clip"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


@dataclass(frozen=True)
class UnfuseOps(Pass):
    """Spell out the fused ops that hold a weight or a bias, and the activations that stand between them."""

    runs_as = "rewrite"

    def run(self, program: Program, context: Context) -> None:
        for node in program.nodes(*_KEPT):
            _declare_result(program, node)
        # Some need a rank that is known only once those before them are standard ops.
        while unfused := [node for node in program.nodes(*_FUSED) if _unfuse(program, node)]:
            for node in unfused:
                context.log.changed(node.name, f"ONNX Runtime's {node.op} is now standard ops")
            program.tidy()
            infer_types(program)


def _unfuse(program: Program, node: Node) -> bool:
    return _FUSED[kind(node)](Expansion(program, node), node)


def _layer(add: Expansion, node: Node) -> bool:
    """FusedConv, which may add a fourth input before its activation, and FusedGemm."""
    own = {key: each for key, each in node.attrs.items() if not key.startswith("activation")}
    activation, listed = node.attrs.get("activation"), node.attrs.get("activation_params", ())
    if activation is not None and activation not in _PARAMETERS:
        return False
    y = layer = add(node.op.removeprefix("Fused"), *node.inputs[: 3 if given(node, 2) else 2], **own)
    if (summand := given(node, 3)) is not None:
        y = add("Add", y, summand)
    if activation == "Clip":
        y = add("Clip", y, *listed)
    elif activation is not None:
        names = _PARAMETERS[activation]
        named = {name: node.attrs[f"activation_{name}"] for name in names if f"activation_{name}" in node.attrs}
        y = add(activation, y, **named, **(dict(zip(names, listed, strict=True)) if names and listed else {}))
    add.finish(layer, y)
    return True


def _product(add: Expansion, node: Node) -> bool:
    flags = [(node.attrs.get(f"trans{side}", 0), node.attrs.get(f"transBatch{side}", 0)) for side in "AB"]
    if any(any(own) and rank(x) is None for x, own in zip(node.inputs, flags, strict=True)):
        return False
    if any(x.dtype is not None and not is_float(x) for x in node.inputs):
        return False
    operands = []
    for x, (swapped, rows_first) in zip(node.inputs, flags, strict=True):
        order = list(range(rank(x) or 0))
        order = [*order[1:-1], 0, order[-1]] if rows_first else order
        order = [*order[:-2], *order[:-3:-1]] if swapped else order
        operands.append(x if order == sorted(order) else add("Transpose", x, perm=order))
    product, alpha = add("MatMul", *operands), node.attrs.get("alpha", 1.0)
    add.finish(product, product if alpha == 1 else add("Mul", product, alpha))
    return True


def _attention(add: Expansion, node: Node) -> bool:
    weight, mask, past = value(node, 1), given(node, 3), given(node, 4)
    if weight is None or weight.dtype != np.float32 or (mask is not None and rank(mask) not in (1, 2, 3)):
        return False
    if node.attrs.get("do_rotary", 0) or node.attrs.get("past_present_share_buffer", 0):
        return False
    heads, widths = node.attrs["num_heads"], node.attrs.get("qkv_hidden_sizes") or [weight.shape[1] // 3] * 3
    products, split = [], []
    for role, width, end in zip(("query", "key", "value"), widths, np.cumsum(widths).tolist(), strict=True):
        part = np.ascontiguousarray(weight[:, end - width : end])
        products.append(y := add("MatMul", node.inputs[0], add.program.constant(f"{node.inputs[1].name}.{role}", part)))
        if (bias := given(node, 2)) is not None:
            y = add("Add", y, add("Slice", bias, [end - width], [end]))
        split.append(add("Transpose", add("Reshape", y, [0, 0, heads, width // heads]), perm=[0, 2, 1, 3]))
    queries, keys, values = split
    if past is not None:
        keys, values = (add("Concat", add("Gather", past, at), new, axis=2) for at, new in enumerate((keys, values)))

    scores = add("MatMul", queries, add("Transpose", keys, perm=[0, 1, 3, 2]))
    scores = add("Mul", scores, node.attrs.get("scale") or 1 / math.sqrt(widths[0] // heads))
    if (bias := given(node, 5)) is not None:
        scores = add("Add", scores, bias)
    total, own = (add("Gather", add("Shape", each), 2) for each in (keys, queries))
    places = add("Range", 0, total, 1)
    if mask is not None:
        kept = _unmasked(add, mask, places, node.inputs[0])
        scores = add("Add", scores, add("Where", kept, 0.0, node.attrs.get("mask_filter_value", -10000.0)))
    if node.attrs.get("unidirectional", 0):
        asking = add("Unsqueeze", add("Range", add("Sub", total, own), total, 1), [1])
        scores = add("Add", scores, add("Where", add("Greater", places, asking), _NEVER, 0.0))
    mixed = add("MatMul", add("Softmax", scores, axis=-1), values)
    output = add("Reshape", add("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, widths[2]])
    add.finish(products[0], output, add("Concat", add("Unsqueeze", keys, [0]), add("Unsqueeze", values, [0]), axis=0))
    return True


def _unmasked(add: Expansion, mask: Tensor, places: Tensor, x: Tensor) -> Tensor:
    """Which scores count. A vector holds where each sequence ends and then, perhaps, where each starts."""
    numbers = add("Cast", mask, to=TensorProto.INT64)
    if rank(mask) != 1:
        return add("Unsqueeze", add("Greater", numbers, 0), [1, 2] if rank(mask) == 2 else [1])
    count = add("Gather", add("Shape", x), [0])
    padded = add("Pad", numbers, add("Concat", [0], count, axis=0))
    ends, starts = (add("Slice", padded, add("Mul", count, at), add("Mul", count, at + 1)) for at in (0, 1))
    ends, starts = (add("Unsqueeze", each, [1, 2, 3]) for each in (ends, starts))
    return add("And", add("Less", places, ends), add("GreaterOrEqual", places, starts))


def _embedding(add: Expansion, node: Node) -> bool:
    ids, segments, mask, places = node.inputs[0], given(node, 1), given(node, 7), given(node, 8)
    if not is_float(node.inputs[2]):
        return False
    if places is None:
        places = add("Range", 0, add("Gather", add("Shape", ids), 1), 1)
    words = add("Gather", node.inputs[2], ids)
    total = add("Add", words, add("Gather", node.inputs[3], places))
    if segments is not None:
        total = add("Add", total, add("Gather", node.inputs[4], segments))
    lengths = add("ReduceSum", add("Sub", ids, ids) if mask is None else mask, [1], keepdims=0)
    add.finish(words, _normalized(add, node, total, *node.inputs[5:7]), lengths, total)
    return True


def _skip_norm(add: Expansion, node: Node) -> bool:
    if not is_float(node.inputs[2]) or _shows_statistics(add.program, node):
        return False
    is_rms = "Simplified" in node.op
    total = add("Add", _biased(add, node, 4 - is_rms), node.inputs[1])
    if is_rms:
        output = _rms(add, total, node.inputs[2], node.attrs.get("epsilon", 1e-12))
    else:
        output = _normalized(add, node, total, *node.inputs[2 : 4 if given(node, 3) else 3])
    add.finish(output, output, None, None, total)
    return True


def _rms_norm(add: Expansion, node: Node) -> bool:
    if not is_float(node.inputs[1]) or node.attrs.get("axis", -1) != -1 or _shows_statistics(add.program, node):
        return False
    output = _rms(add, node.inputs[0], node.inputs[1], node.attrs.get("epsilon", 1e-5))
    add.finish(output, output)
    return True


def _shows_statistics(program: Program, norm: Node) -> bool:
    return any(each.name and (each.outputs or program.is_output(each)) for each in norm.outputs[1:3])


def _rms(add: Expansion, x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    square = add("Pow", x, 2.0)
    mean = add("ReduceMean", square, [-1]) if add.program.opset >= 18 else add("ReduceMean", square, axes=[-1])
    return add("Mul", add("Div", x, add("Sqrt", add("Add", mean, float(epsilon)))), gain)


def _declare_result(program: Program, node: Node) -> None:
    """Shape inference does not know these ops, and so nothing after them."""
    name = node.outputs[0].name
    if name not in program.declared and all(map(is_float, program.graph.outputs)):
        shape = None if node.op == "RotaryEmbedding" else [None] * 3
        program.declared[name] = helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def _normalized(add: Expansion, node: Node, *operands: Tensor) -> Tensor:
    return add("LayerNormalization", *operands, axis=-1, epsilon=node.attrs.get("epsilon", 1e-12))


def _gelu(add: Expansion, node: Node) -> bool:
    if not is_float(x := node.inputs[0]):
        return False
    if node.op == "QuickGelu":
        alpha = node.attrs.get("alpha", 1.702)
        output = add("Mul", x, add("Sigmoid", x if alpha == 1 else add("Mul", x, alpha)))
    else:
        output = add("Gelu", _biased(add, node, 1), **({"approximate": "tanh"} if node.op == "FastGelu" else {}))
    add.finish(output, output)
    return True


def _biased(add: Expansion, node: Node, index: int) -> Tensor:
    return node.inputs[0] if (bias := given(node, index)) is None else add("Add", node.inputs[0], bias)


_FUSED: dict[str, Callable[[Expansion, Node], bool]] = {
    f"com.microsoft.{op}": unfuse
    for unfuse, ops in (
        (_layer, ("FusedConv", "FusedGemm")),
        (_product, ("FusedMatMul", "TransposeMatMul")),
        (_attention, ("Attention",)),
        (_embedding, ("EmbedLayerNormalization",)),
        (_skip_norm, ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")),
        (_gelu, ("Gelu", "BiasGelu", "FastGelu", "QuickGelu")),
    )
    for op in ops
} | {"SimplifiedLayerNormalization": _rms_norm}  # which the runtime puts among the standard ops
_KEPT = tuple(f"com.microsoft.{op}" for op in ("GroupQueryAttention", "MultiHeadAttention", "RotaryEmbedding"))
