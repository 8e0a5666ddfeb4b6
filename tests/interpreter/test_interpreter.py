import copy
import json
import pickle
import weakref
from typing import Literal

import numpy as np
import onnx
import onnx.inliner
import onnxruntime as ort
import pytest
import torch
from onnx import numpy_helper, parser, version_converter
from torch import nn

from qcompiler.errors import ConfigError, DataError, ModelError
from qcompiler.interpreter.interpreter import Input, Interpreter
from qcompiler.interpreter.ops import register_op, registry


def model(graph, opset=21, **constants):
    """A model from ONNX text. A constant is an array, or the shape of a random one."""
    proto = parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "my" : 3]> {graph}')
    rng = np.random.default_rng(0)
    for name, value in constants.items():
        array = rng.standard_normal(value).astype(np.float32) if isinstance(value, tuple) else np.asarray(value)
        proto.graph.initializer.append(numpy_helper.from_array(array, name))
    return proto


def trained(module):
    return {module.onnx_name(parameter) for parameter in module.parameters()}


class Gain(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.gain, self.calls = nn.Parameter(torch.tensor(value)), 0

    def forward(self, x):
        self.calls += 1
        return x * self.gain


@pytest.fixture
def net():
    """Convolution, normalization, shape arithmetic, a GRU and a classifier."""
    graph = """
        g (float[N,3,4,4] x) => (float[N,5] y) <float low = {0}, float high = {6}, int64[2] rest = {4, -1}> {
            c = Conv<pads = [1, 1, 1, 1]>(x, w)
            n = BatchNormalization(c, gamma, beta, mean, var)
            r = Clip(n, low, high)
            big = Resize(r, , scales)
            batch = Shape<end = 1>(big)
            shape = Concat<axis = 0>(batch, rest)
            rows = Reshape(big, shape)
            filler = ConstantOfShape(shape_of_bias)
            normed = LayerNormalization(rows, gain, filler)
            steps = Transpose<perm = [1, 0, 2]>(normed)
            all, state = GRU<hidden_size = 2, linear_before_reset = 1>(steps, gw, gr)
            last = Gather(state, zero)
            cast = Cast<to = 1>(last)
            y = Gemm<transB = 1>(cast, fc, bias)
        }"""
    shapes = {"w": (4, 3, 3, 3), "gamma": (4,), "beta": (4,), "mean": (4,), "gain": (64,), "fc": (5, 2), "bias": (5,)}
    fixed = {"var": np.float32([1, 2, 3, 4]), "scales": np.float32([1, 1, 2, 2]), "zero": 0, "shape_of_bias": [64]}
    return Interpreter(model(graph, gw=(1, 6, 64), gr=(1, 6, 2), **shapes, **fixed))


@pytest.fixture
def x():
    return torch.randn(2, 3, 4, 4, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def branches():
    """Both branches have a weight called w, and a Loop runs one of them three times."""
    return Interpreter(
        model("""
        g (float[2] x, bool flag) => (float[2] y, float[3,2] all) <int64 trips = {3}> {
            y, all = Loop<body = b (int64 i, bool go, float[2] s) => (bool go, float[2] t, float[2] t) {
                t = If<then_branch = a () => (float[2] u) <float[2] w = {0.25, 2}> { u = Mul(s, w) },
                       else_branch = b () => (float[2] u) <float[2] w = {0.75, 1}> { u = Sum(s, w, x) }>(flag)
            }>(trips, , x)
        }""")
    )


def assert_matches_runtime(proto, feeds, tolerance):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    expected = ort.InferenceSession(proto.SerializeToString(), options).run(None, feeds)
    module = Interpreter(proto)
    results = module.run(feeds, module.output_names)
    for name, wanted in zip(module.output_names, expected, strict=True):
        limit = (1e-2 if wanted.dtype == np.float16 else tolerance) * np.abs(wanted.astype(float)).max(initial=0)
        label = f"{proto.graph.name}: {name}"
        np.testing.assert_allclose(results[name].detach().numpy(), wanted, 0, limit, err_msg=label, strict=True)
    return module, results


def test_awkward_models_match_the_runtime_and_train_every_parameter(shared):
    folders = sorted((shared / "awkward").iterdir())
    assert len(folders) >= 36
    for folder in folders:
        proto = onnx.inliner.inline_local_functions(onnx.load(folder / "model.onnx"))
        if any(entry.domain == "" and entry.version < 13 for entry in proto.opset_import):
            proto = version_converter.convert_version(proto, 13)
        proto.graph.name, batch = folder.name, json.loads((folder / "case.json").read_text())["batch"] or 2
        feeds = {name: array[:batch] for name, array in np.load(folder / "test.npz").items()}
        module, results = assert_matches_runtime(proto, feeds, 1e-4)
        weights = {node.input[1] for node in proto.graph.node if node.op_type in ("Conv", "Gemm", "MatMul", "LSTM")}
        assert weights & set(module.constant_names) <= trained(module), folder.name
        if not any(value.is_floating_point() for value in results.values()):
            continue
        sum(value.float().sum() for value in results.values()).backward()
        gradients = [parameter.grad for parameter in module.parameters()]
        unreached = ("if_outer_scope", "qat_export")  # a branch not taken; integers, which `to_torch` lifts first
        assert all(gradient is not None for gradient in gradients) or folder.name in unreached, folder.name
        assert all(gradient.isfinite().all() for gradient in gradients if gradient is not None), folder.name


def test_efficientnet_matches_the_runtime(shared):
    proto = onnx.load(shared / "models" / "efficientnet_lite0.onnx")
    image = np.random.default_rng(0).standard_normal((1, 3, 224, 224)).astype(np.float32)
    module, _ = assert_matches_runtime(proto, {proto.graph.input[0].name: image}, 1e-4)
    statistics = {name for node in proto.graph.node if node.op_type == "BatchNormalization" for name in node.input[3:]}
    arrays = {tensor.name for tensor in proto.graph.initializer if tensor.dims and tensor.data_type == tensor.FLOAT}
    assert trained(module) == arrays - statistics


def test_weights_are_parameters_and_structure_is_not(net):
    assert trained(net) == {"w", "gamma", "beta", "gain", "gw", "gr", "fc", "bias"}
    assert set(net.state_dict()) == {f"constants.{name}" for name in trained(net) | {"mean", "var"}}
    assert net.constant("w") is dict(net.named_parameters())["constants.w"]
    assert net.constant("scales").tolist() == [1, 1, 2, 2]
    with pytest.raises(ConfigError, match="Did you mean 'gamma'"):
        net.constant("gama")


def test_masks_factors_grids_and_scales_are_never_trained():
    graph = """
        g (float[2,2] x) => (float[2,1] y) {
            a = Sub(x, pixel_mean)
            b = Mul(a, factor)
            c = Sum(b, mask, anchors, positions, zeros)
            masked = Mul(raw, keep)
            turned = Transpose(masked)
            d = MatMul(c, turned)
            q = QuantizeLinear(w, scale)
            dq = DequantizeLinear(q, scale)
            e = MatMul(d, dq)
            y = Add(e, lone_bias)
            unread = MatMul(x, dead)
        }"""
    tables = {"mask": [0, -np.inf], "anchors": [0.5, 1.5], "zeros": [0, 0], "keep": [0, 1], "scale": 0.1, "factor": 0.3}
    shapes = {"pixel_mean": (2,), "positions": (2, 2), "raw": (2, 2), "w": (2, 1), "lone_bias": (1,), "dead": (2, 2)}
    module = Interpreter(model(graph, **shapes, **{name: np.float32(value) for name, value in tables.items()}))
    assert trained(module) == {"positions", "zeros", "raw", "w", "lone_bias"}


def test_any_names_give_distinct_readable_keys():
    names = ["a.b", "a/b", "a_b_2", "training", "/", "权重"]
    proto = model("g (float[2] x) => (float[2] y) { y = Sum(x) }", **dict.fromkeys(names, (2,)))
    proto.graph.node[0].input.extend(names)
    proto.graph.input[0].name = proto.graph.node[0].input[0] = "input:0"
    module = Interpreter(proto)
    keys = [key.removeprefix("constants.") for key, _ in module.named_parameters()]
    assert keys == ["a_b", "a_b_2", "a_b_2_2", "training_2", "tensor", "权重"]
    assert [module.onnx_name(parameter) for parameter in module.parameters()] == names
    torch.testing.assert_close(module(**{"input:0": torch.zeros(2)}), sum(module.parameters()))


def test_gradients_match_finite_differences(net, x):
    net.double()
    names, values = zip(*net.named_parameters(), strict=True)

    def function(x, *values):
        return torch.func.functional_call(net, dict(zip(names, values, strict=True)), x)

    inputs = x.double().requires_grad_(), *values
    assert torch.autograd.gradcheck(function, inputs, eps=1e-3, atol=1e-4, rtol=1e-2, fast_mode=True)  # a Cast rounds


def test_training_lowers_the_loss_and_keeps_the_statistics_and_the_model(net, x):
    torch.testing.assert_close(net.train()(x), net.eval()(x), rtol=0, atol=0)
    mean, optimizer, losses = net.constant("mean").clone(), torch.optim.Adam(net.train().parameters(), 0.05), []
    for _ in range(30):
        optimizer.zero_grad()
        losses.append(nn.functional.cross_entropy(net(x), torch.tensor([0, 3])))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 4
    assert torch.equal(net.constant("mean"), mean)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_is_independent_and_its_state_loads_back(net, x, clone):
    net.attach("c", Gain(2.0))
    net.attach(Input("y", 1), Gain(3.0))
    before, twin = net(x), clone(net)
    assert torch.equal(twin(x), before)
    for parameter in twin.parameters():
        parameter.data.mul_(0.5)
    assert torch.equal(net(x), before)
    assert not torch.equal(twin(x), before)
    net.load_state_dict(twin.state_dict())
    assert torch.equal(net(x), twin(x))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_converts_to_another_float_type(net, x, dtype):
    expected, y = net(x), net.to(dtype)(x.to(dtype))
    assert y.dtype is dtype
    torch.testing.assert_close(y.float(), expected, rtol=0, atol=0.2)


def test_shape_arithmetic_stays_exact_in_half_precision():
    graph = """
        g (float[N] x) => (float[?] y) <float[1] half = {0.5}, int64[1] start = {0}> {
            shape = Shape(x)
            length = Cast<to = 1>(shape)
            middle = Mul(length, half)
            end = Cast<to = 7>(middle)
            y = Slice(x, start, end)
        }"""
    assert len(Interpreter(model(graph)).bfloat16()(torch.zeros(2002, dtype=torch.bfloat16))) == 1001


def test_reads_the_quantization_ops_of_the_runtimes_own_domain():
    graph = """
        g (float[3] x) => (float[3] y) {
            q = com.microsoft.QuantizeLinear(x, scale, zero)
            y = com.microsoft.DequantizeLinear(q, scale, zero)
        }"""
    module = Interpreter(model(graph, opset=17, scale=np.float32(0.5), zero=np.uint16(2)))
    assert module(torch.tensor([-9, 300.3, 1e6])).tolist() == [-1, 300.5, 32766.5]


def test_autocast_computes_in_half_precision_and_keeps_float_gradients(net, x):
    with torch.autocast("cpu", torch.bfloat16):
        values = net.run({"x": x}, ["c", "y"])
    assert values["c"].dtype is torch.bfloat16
    torch.testing.assert_close(values["y"].float(), net(x), rtol=0, atol=0.2)
    values["y"].sum().backward()
    assert {parameter.grad.dtype for parameter in net.parameters()} == {torch.float32}


def test_on_another_device_no_shape_is_read_back_from_it(net, x):
    """The meta device has no values, so reading one from it would fail."""
    y = net.to("meta")(x.to("meta"))
    assert (y.device.type, y.shape) == ("meta", (2, 5))


def test_distributed_data_parallel_gives_the_same_gradients(net, x, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    expected = torch.autograd.grad(net(x).sum(), list(net.parameters()))
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        parallel = nn.parallel.DistributedDataParallel(net)
        for _ in range(2):
            net.zero_grad()
            parallel(x).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(tuple(parameter.grad for parameter in net.parameters()), expected)


def test_spans_chain_and_run_only_what_they_need(net, x):
    early, late = Gain(2.0), Gain(1.0)
    net.attach("r", early)
    net.attach("y", late)
    middle = net.run({"x": x}, ["r"])
    assert (early.calls, late.calls) == (1, 0)
    y = net.run(middle, ["y"])["y"]
    assert (early.calls, late.calls) == (1, 1)
    assert torch.equal(y, net(x))
    assert net.run({}, ["w"])["w"] is net.constant("w")
    assert not net.run({"x": x, "w": torch.zeros(4, 3, 3, 3)}, ["c"])["c"].any()


def test_a_fed_output_of_a_node_survives_when_the_node_runs():
    module = Interpreter(model("g (float[2] x) => (float[1] y) { a, b = Split<num_outputs = 2>(x) y = Add(a, b) }"))
    assert module.run({"x": torch.tensor([1.0, 2.0]), "a": torch.tensor([10.0])}, ["y"])["y"] == 12


def test_dead_tensors_are_freed_on_the_way(net, x):
    seen, alive = [], []
    net.attach("c", lambda value: seen.append(weakref.ref(value)) or value)
    net.attach("big", lambda value: alive.append(seen[-1]() is not None) or value)
    with torch.no_grad():
        net(x)
        net.run({"x": x}, ["c", "y"])
    assert alive == [False, True]


def test_a_hook_serves_all_readers_or_one_input():
    module = Interpreter(model("g (float[1] x) => (float[1] a, float[1] y) { a = Neg(x) y = Sub(a, a) }"))
    module.attach("x", lambda value: value + 1)
    module.attach("a", Gain(2.0))
    module.attach(Input("y", 1), Gain(10.0))
    assert [value.item() for value in module(torch.ones(1))] == [-4, 36]
    assert list(module.state_dict()) == ["hooks.a.gain", "hooks.y:1.gain"]
    assert not module.eval().hook("a").training
    module.remove_hook(Input("y", 1))
    module.remove_hook("a")
    assert [value.item() for value in module(torch.ones(1))] == [-2, 0]
    assert module.hook("a") is None


def test_subgraphs_have_parameters_gradients_and_hooks(branches):
    x, yes, no = torch.ones(2), torch.tensor(True), torch.tensor(False)
    assert trained(branches) == {"w", "w#2"}
    y, rows = branches(x, flag=yes)
    assert rows.tolist() == [[0.25, 2], [0.25**2, 4], [0.25**3, 8]]
    assert torch.autograd.grad(y.sum(), branches.constant("w"))[0].tolist() == [3 * 0.25**2, 12]
    branches.attach("w", weight := Gain(2.0))
    branches.attach("u", inner := Gain(0.5))
    assert torch.equal(branches(x, yes)[0], y)
    assert (weight.calls, inner.calls) == (1, 3)
    branches.attach(Input("u#2", 2), torch.zeros_like)
    assert branches(x, no)[0].tolist() == [3.25, 4]
    with pytest.raises(ConfigError, match="inside a subgraph"):
        branches.run({"x": x, "flag": yes}, ["u"])


def test_wrong_names_and_inputs_are_explained(net, x):
    with pytest.raises(DataError, match=r"takes the inputs \['x'\]"):
        net(x, x=x)
    with pytest.raises(DataError, match="array of numbers"):
        net("image.png")
    with pytest.raises(DataError, match=r"needs the model's inputs \['x'\]"):
        net.run({}, ["y"])
    with pytest.raises(ConfigError, match="Did you mean 'rows'"):
        net.run({"x": x}, ["rowz"])
    with pytest.raises(ConfigError, match="has no input 2"):
        net.attach(Input("c", 2), torch.neg)
    with pytest.raises(ModelError, match=r"Conv that makes 'c' failed on float32\[2, 2, 4, 4\]"):
        net(x[:, :2])


def test_everything_unsupported_is_listed_at_once():
    graph = """
        g (float[2,2] x, bool flag) => (float[2,2] y) {
            a = Det(x)
            b = Det(a)
            c = my.Magic(b)
            d = Pad<mode = "mirror">(c, c)
            e = Relu<leak = 0.1>(d)
            f = Concat(e)
            y = If<then_branch = t () => (float u) { u = Unique(f) },
                   else_branch = e () => (float v) { v = Neg(nowhere) }>(flag)
        }"""
    with pytest.raises(ModelError) as raised:
        Interpreter(model(graph))
    parts = ["Det: at 'a' and 1 more", "Magic (domain my)", "mode='mirror'", "'leak'", "no attribute 'axis'", "Unique"]
    assert [part for part in [*parts, "'nowhere'", "register_op"] if part not in str(raised.value)] == []
    with pytest.raises(ModelError, match="opset 11"):
        Interpreter(model("g (float x) => (float y) { y = Softmax(x) }", opset=11))


def test_users_register_their_own_ops(monkeypatch):
    monkeypatch.setattr(registry, "_OPS", dict(registry._OPS))

    @register_op("Shift", domain="my")
    def shift(x, offset, *, side: Literal["up", "down"] = "up", opset):
        return x + opset * (offset if side == "up" else -offset)

    graph = 'g (float[2] x) => (float[2] y) {{ y = my.Shift<side = "{}">(x, offset) }}'
    module = Interpreter(model(graph.format("down"), offset=np.float32([0.25, 1])))
    assert module(torch.zeros(2)).tolist() == [-0.75, -3]
    assert trained(module) == {"offset"}
    with pytest.raises(ModelError, match="side='left'"):
        Interpreter(model(graph.format("left"), offset=(2,)))
    with pytest.raises(ConfigError, match="name of an operator"):
        register_op(shift)
