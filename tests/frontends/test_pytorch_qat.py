"""Modules from `torch.ao`'s quantization-aware training."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.quantization.quantize_fx import prepare_qat_fx

import qcompiler as qc
from tests.graphs import constants, op_types, run, sqnr
from tests.judging import integer_weighted

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*reduce_range", "ignore:.*deprecated")


def trained(backend):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(2), nn.Linear(16, 5)]
    module = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub())
    nn.init.uniform_(module[2].weight, -2, 2)
    module.qconfig = quantization.get_default_qat_qconfig(backend)
    module = quantization.prepare_qat(quantization.fuse_modules_qat(module, [["1", "2", "3"]]))
    for _ in range(20):
        module(torch.randn(16, 3, 6, 6))
    return module


@pytest.mark.parametrize("backend", ["x86", "qnnpack"])  # 7-bit activations and scales for each channel, or neither
def test_its_fake_quantizers_are_adopted(backend):
    module, x = trained(backend), 1.5 * torch.randn(64, 3, 6, 6)
    state = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    result = qc.quantize(module, x)
    assert module.training
    assert all(torch.equal(tensor, state[name]) for name, tensor in module.state_dict().items())

    assert (integer_weighted(result.model), result.report.float_layers) == (2, [])
    assert not {"BatchNormalization", "Div"} & set(op_types(result.model))
    scales = [array.item() for array in constants(result.model).values() if array.size == 1]
    assert module[1].activation_post_process.scale.item() in scales
    want = module.eval().apply(quantization.disable_observer)(x).detach().numpy()
    got = run(result.model, {result.model.graph.input[0].name: x.numpy()}, optimized=True)[0]
    assert np.mean(np.isclose(want, got, atol=1e-5)) > 0.9
    assert sqnr(want, got) > 40


def test_a_graph_module_whose_quantizers_are_shared():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32, 5)]
    x = torch.randn(64, 3, 6, 6)
    module = prepare_qat_fx(nn.Sequential(*layers), quantization.get_default_qat_qconfig_mapping("x86"), (x,))
    module(x)
    result = qc.quantize(module, x)
    want = module.eval().apply(quantization.disable_observer)(x).detach().numpy()
    assert sqnr(want, run(result.model, {result.model.graph.input[0].name: x.numpy()}, optimized=True)[0]) > 40
    assert (result.report.violations, result.report.float_layers) == ((), [])


def test_fake_quantizers_that_saw_no_data_are_left_to_calibration():
    module = nn.Sequential(quantization.QuantStub(), nn.Linear(8, 8))
    module.qconfig = quantization.get_default_qat_qconfig("qnnpack")
    assert "QuantizeLinear" not in op_types(qc.convert(quantization.prepare_qat(module), torch.randn(4, 8)))
