"""Ops on seeded random attributes, against ONNX Runtime."""

import numpy as np
import onnxruntime as ort
import pytest
import torch
from onnx import helper, numpy_helper, parser

from qcompiler.interpreter.interpreter import Interpreter

DRAWS = 60


def pick(rng, *options):
    return options[rng.integers(len(options))]


def some(rng, low, high, count):
    return rng.integers(low, high + 1, count).tolist()


def floats(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def window(rng, same_with_dilations=False):
    rank = pick(rng, 1, 2, 2, 3)
    kernel = some(rng, 1, 3, rank)
    attributes = {"kernel_shape": kernel, "strides": some(rng, 1, 3, rank)}
    auto_pad = pick(rng, "NOTSET", "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    if auto_pad == "NOTSET":
        begins, ends = ([int(rng.integers(size)) for size in kernel] for _ in range(2))
        attributes["pads"] = begins + pick(rng, begins, ends)
    elif auto_pad != "VALID":  # the runtime crops where a stride beyond the kernel makes the padding negative
        attributes["strides"] = np.minimum(attributes["strides"], kernel).tolist()
    if (same_with_dilations or not auto_pad.startswith("SAME")) and pick(rng, True, False):
        attributes["dilations"] = some(rng, 1, 2, rank)
    return floats(rng, 2, 4, *some(rng, 5, 8, rank)), attributes | {"auto_pad": auto_pad}


def conv(rng):
    (x, attributes), group = window(rng), pick(rng, 1, 2, 4)
    weight = floats(rng, 8, 4 // group, *attributes["kernel_shape"])
    return "Conv", [x, weight, pick(rng, None, floats(rng, 8))], attributes | {"group": group}, 1


def channel_scaling(rng):
    rank = pick(rng, 1, 2, 3)
    inputs = [
        floats(rng, 2, 4, *some(rng, 2, 5, rank)),
        floats(rng, 4, 1, *[1] * rank),
        pick(rng, None, floats(rng, 4)),
    ]
    return (
        "Conv",
        inputs,
        {"group": 4, "strides": [pick(rng, 1, 1, 2)] * rank, "pads": [pick(rng, 0, 0, 1)] * 2 * rank},
        1,
    )


def conv_transpose(rng):
    (x, attributes), group = window(rng, same_with_dilations=True), pick(rng, 1, 2)
    strides, kernel = np.array(attributes["strides"]), np.array(attributes["kernel_shape"])
    if "pads" in attributes and pick(rng, True, False, False):
        del attributes["pads"]
        full = (np.array(x.shape[2:]) - 1) * strides + (kernel - 1) * attributes.get("dilations", 1) + 1
        attributes["output_shape"] = (full - some(rng, 0, 3, len(full))).tolist()
    elif not attributes["auto_pad"].startswith("SAME"):
        attributes["output_padding"] = rng.integers(strides).tolist()
    inputs = [x, floats(rng, 4, 3, *kernel), pick(rng, None, floats(rng, 3 * group))]
    return "ConvTranspose", inputs, attributes | {"group": group}, 1


def pool(rng):
    x, attributes = window(rng)
    return x, attributes | {"ceil_mode": pick(rng, 0, 1) if "pads" in attributes else 0}


def max_pool(rng):
    x, attributes = pool(rng)
    return "MaxPool", [x], attributes | {"storage_order": pick(rng, 0, 1)}, pick(rng, 1, 1, 2)


def average_pool(rng):
    x, attributes = pool(rng)
    return "AveragePool", [x], attributes | {"count_include_pad": pick(rng, 0, 1)}, 1


def lp_pool(rng):
    x, attributes = pool(rng)
    return "LpPool", [x], attributes | {"p": pick(rng, 1, 2, 3)}, 1


def resize(rng):
    x, mode = floats(rng, 1, 2, *some(rng, 3, 9, 2)), pick(rng, "nearest", "nearest", "linear", "linear", "cubic")
    coordinates = pick(rng, "half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "half_pixel_symmetric")
    attributes = {"mode": mode, "coordinate_transformation_mode": coordinates}
    if mode == "nearest":
        attributes["nearest_mode"] = pick(rng, "floor", "floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    if mode == "cubic":
        attributes |= {"cubic_coeff_a": pick(rng, -0.5, -0.75), "exclude_outside": pick(rng, 0, 1)}
    if pick(rng, True, False):
        return "Resize", [x, None, None, np.array([1, 2, *some(rng, 1, 14, 2)])], attributes, 1
    scales = np.array([1, 1, *rng.choice([0.5, 0.7, 1.5, 2, 2, 3], 2)], np.float32)
    return "Resize", [x, None, scales], attributes, 1


def pad(rng):
    mode = pick(rng, "constant", "reflect", "edge", "wrap")
    pads = np.array(some(rng, -1 if mode == "constant" else 0, 3, 6))
    return "Pad", [floats(rng, 4, 5, 6), pads, pick(rng, None, floats(rng))], {"mode": mode}, 1


def slice_(rng):
    count = pick(rng, 1, 2, 3)
    bounds = [rng.choice([*range(-8, 9), 2**40, -(2**40)], count) for _ in range(2)]
    axes, steps = rng.permutation(3)[:count] - pick(rng, 0, 3), rng.choice([-3, -2, -1, 1, 1, 2], count)
    return "Slice", [floats(rng, 4, 5, 6), *bounds, axes, steps], {}, 1


def gemm(rng):
    flip_a, flip_b = some(rng, 0, 1, 2)
    a, b = floats(rng, *(3, 4)[:: -1 if flip_a else 1]), floats(rng, *(4, 5)[:: -1 if flip_b else 1])
    c = pick(rng, None, floats(rng), floats(rng, 5), floats(rng, 3, 1), floats(rng, 3, 5))
    scales = {"alpha": pick(rng, 1.0, -0.5), "beta": pick(rng, 1.0, 0.0, 2.0)}
    return "Gemm", [a, b, c], {"transA": flip_a, "transB": flip_b, **scales}, 1


def prelu(rng):
    slope = floats(rng, *pick(rng, (1,), (3,), (3, 1), (3, 1, 1), (1, 3, 1, 1), (3, 1, 1, 1), (3, 3, 3)))
    return "PRelu", [floats(rng, 3, 3, 3, 3), slope], {}, 1


def recurrent(rng):
    op_type, gates, functions = pick(rng, ("LSTM", 4, 3), ("LSTM", 4, 3), ("GRU", 3, 2), ("GRU", 3, 2), ("RNN", 1, 1))
    direction = pick(rng, "forward", "reverse", "bidirectional")
    sides, attributes = 1 + (direction == "bidirectional"), {"direction": direction, "hidden_size": 4}
    inputs = [floats(rng, 5, 3, 2), floats(rng, sides, gates * 4, 2), floats(rng, sides, gates * 4, 4) / 2]
    inputs += [pick(rng, None, floats(rng, sides, gates * 8)), pick(rng, None, None, np.int32(some(rng, 1, 5, 3)))]
    inputs += [pick(rng, None, floats(rng, sides, 3, 4)) for _ in range(1 + (op_type == "LSTM"))]
    if op_type == "LSTM":
        inputs.append(pick(rng, None, None, floats(rng, sides, 12)))
        attributes["input_forget"] = pick(rng, 0, 0, 0, 1)
    if op_type == "GRU":
        attributes["linear_before_reset"] = pick(rng, 0, 1, 1)
    attributes |= pick(rng, {}, {}, {}, {"clip": 0.8})
    if pick(rng, True, False, False):
        attributes["activations"] = [pick(rng, "Tanh", "Sigmoid", "Softsign") for _ in range(functions * sides)]
    return op_type, inputs, attributes, 2 + (op_type == "LSTM")


def roi_align(rng):
    corners = rng.uniform(-2, 9, (3, 2))
    regions = np.hstack([corners, corners + rng.uniform(0.2, 9, (3, 2))]).astype(np.float32)
    attributes = {"output_height": 2, "output_width": 3, "sampling_ratio": pick(rng, 0, 2), "spatial_scale": 0.5}
    attributes["coordinate_transformation_mode"] = pick(rng, "half_pixel", "output_half_pixel")
    return "RoiAlign", [floats(rng, 2, 3, 6, 7), regions, np.array([1, 0, 1])], attributes, 1


def runtime(model, feeds):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return ort.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def model_of(nodes, x, constants, outputs, opset=21):
    source = helper.make_tensor_value_info("in0", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
    graph = helper.make_graph(
        nodes, "g", [source], [helper.make_empty_tensor_value_info(n) for n in outputs], constants
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


@pytest.mark.parametrize(
    "draw",
    [
        conv,
        channel_scaling,
        conv_transpose,
        max_pool,
        average_pool,
        lp_pool,
        resize,
        pad,
        slice_,
        gemm,
        prelu,
        recurrent,
        roi_align,
    ],
)
def test_random_attributes_match_the_runtime_and_have_gradients(draw):
    for seed in range(DRAWS):
        op_type, inputs, attributes, output_count = draw(np.random.default_rng(seed))
        names = ["" if value is None else f"in{index}" for index, value in enumerate(inputs)]
        constants = [numpy_helper.from_array(np.asarray(v), n) for n, v in zip(names, inputs, strict=True) if n][1:]
        outputs = [f"out{index}" for index in range(output_count)]
        model = model_of([helper.make_node(op_type, names, outputs, **attributes)], inputs[0], constants, outputs)
        module, x = Interpreter(model), torch.tensor(inputs[0], requires_grad=True)
        results = module.run({"in0": x}, outputs)
        label = f"seed {seed}: {op_type} {attributes} on {[np.shape(v) if v is not None else v for v in inputs]}"
        for name, expected in zip(outputs, runtime(model, {"in0": inputs[0]}), strict=True):
            np.testing.assert_allclose(results[name].detach().numpy(), expected, 1e-4, 1e-4, err_msg=label, strict=True)
        gradients = torch.autograd.grad(results["out0"].sum(), [x, *module.parameters()])
        assert all(gradient.isfinite().all() for gradient in gradients), label


@pytest.mark.parametrize("granularity", ["tensor", "axis", "block"])
@pytest.mark.parametrize("name", ["INT16", "UINT16", "INT8", "UINT8", "INT4", "UINT4", "INT2", "UINT2"])
def test_quantize_then_dequantize_is_exact(name, granularity):
    rng, bits = np.random.default_rng(0), int(name.split("INT")[1])
    shape, attributes = {"tensor": ((), {}), "axis": ((12,), {}), "block": ((8, 2), {"block_size": 8})}[granularity]
    scale = rng.choice([0.25, 0.1, 0.37], shape).astype(np.float32)
    x = (rng.integers(-(2**bits), 2**bits, (8, 12)) * np.float32(0.375)).astype(np.float32)  # with ties and overflows
    zero = rng.integers(0, 2, shape).astype(helper.tensor_dtype_to_np_dtype(helper.TensorProto.DataType.Value(name)))
    nodes = [
        helper.make_node("QuantizeLinear", ["in0", "scale", "zero"], ["q"], axis=1, **attributes),
        helper.make_node("DequantizeLinear", ["q", "scale", "zero"], ["y"], axis=1, **attributes),
    ]
    constants = [numpy_helper.from_array(np.asarray(scale), "scale"), numpy_helper.from_array(np.asarray(zero), "zero")]
    model = model_of(nodes, x, constants, ["y"], opset=25)
    np.testing.assert_array_equal(Interpreter(model)(x).numpy(), runtime(model, {"in0": x})[0], strict=True)


def text_model(graph):
    return parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {graph}')


def test_sequences_optionals_and_a_scan_with_axes_and_directions():
    model = text_model("""
        g (float[3,4] x) => (float[?,?] joined, int64 count, float[?] last, float[?,?] sums) <int64 one = {1}> {
            rows = SplitToSequence<keepdims = 0>(x)
            row = SequenceAt(rows, one)
            fewer = SequenceErase(rows, one)
            joined = ConcatFromSequence<axis = 1, new_axis = 1>(fewer)
            empty = SequenceEmpty()
            single = SequenceInsert(empty, row)
            count = SequenceLength(single)
            pair = SequenceConstruct(row, row)
            maybe = Optional(pair)
            surely = OptionalGetElement(maybe)
            start = SequenceAt(surely, one)
            last, sums = Scan<num_scan_inputs = 1, scan_input_directions = [1], scan_output_axes = [1],
                              scan_output_directions = [1],
                              body = b (float[4] s, float[4] r) => (float[4] t, float[4] u) {
                t = Add(s, r)
                u = Mul(t, row)
            }>(start, x)
        }""")
    x = floats(np.random.default_rng(0), 3, 4)
    for actual, expected in zip(Interpreter(model)(x), runtime(model, {"x": x}), strict=True):
        np.testing.assert_allclose(actual.numpy(), expected, 1e-6, strict=True)


@pytest.mark.parametrize(
    ("node", "deviation"),
    [
        ("RandomNormal<shape = [20000], mean = 3.0, scale = 2.0>()", 2),
        ("RandomNormalLike<mean = 3.0, scale = 2.0>(x)", 2),
        ("RandomUniform<shape = [20000], low = 2.0, high = 4.0>()", 3**-0.5),
        ("RandomUniformLike<low = 2.0, high = 4.0>(x)", 3**-0.5),
    ],
)
def test_random_ops_have_their_distribution(node, deviation):
    torch.manual_seed(0)
    y = Interpreter(text_model(f"g (float[N] x) => (float[N] y) {{ y = {node} }}"))(torch.zeros(20000))
    assert (y.mean().item(), y.std().item()) == pytest.approx((3, deviation), abs=0.05)
