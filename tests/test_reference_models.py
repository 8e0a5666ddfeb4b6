"""The real models of ../shared, with no options. Few samples keep it quick; docs/benchmarks.md has the full figures."""

import numpy as np
import onnx
from PIL import Image

import qcompiler as qc
from tests.graphs import run, sqnr


def split(reference, name, calibrate, check):
    feeds, _ = reference.samples(name, "calibration", calibrate + check)
    return [{key: array[part] for key, array in feeds.items()} for part in (slice(calibrate), slice(calibrate, None))]


def test_the_demo_keeps_its_accuracy():
    report = qc.demo().report
    assert report.float_score > 90
    assert report.score > report.float_score - 0.5
    assert not report.float_layers


def test_efficientnet_lite0(reference, shared):
    path = shared / "models/efficientnet_lite0.onnx"
    data, test = split(reference, "efficientnet_lite0", 64, 32)
    result = qc.quantize(path, data)
    assert sqnr(run(onnx.load(path), test, True)[0], run(result.model, test, True)[0]) > 20
    assert not result.report.float_layers
    assert result.model.ByteSize() <= 0.28 * path.stat().st_size


def test_mobilenetv3_small(reference):
    import torch

    module = reference.torch_model("mobilenetv3_small")
    data, test = split(reference, "mobilenetv3_small", 64, 48)
    result = qc.quantize(module, data)
    with torch.no_grad():
        want = module(torch.from_numpy(test["image"])).numpy()
    assert sqnr(want, run(result.model, test, True)[0]) > 16
    assert len(result.report.float_layers) <= 3


def test_resnet18_from_its_torch_module(reference):
    import torch

    module = reference.torch_model("resnet18")
    data, test = split(reference, "resnet18", 48, 16)
    result = qc.quantize(module, data)
    with torch.no_grad():
        want = module(torch.from_numpy(test["image"])).numpy()
    assert sqnr(want, run(result.model, test, True)[0]) > 31
    assert not result.report.float_layers
    assert "layer1.0.conv1" in [layer.name for layer in result.report.layers]


def test_distilbert_from_its_torch_module(reference):
    import torch

    module = reference.torch_model("distilbert")
    data, test = split(reference, "distilbert", 64, 48)
    result = qc.quantize(module, data)
    with torch.no_grad():
        want = module(**{key: torch.from_numpy(array) for key, array in test.items()}).logits.numpy()
    assert sqnr(want, run(result.model, test, True)[0]) > 26
    assert sum(layer.integer_kernel for layer in result.report.layers) == 38
    assert result.model.ByteSize() <= 75e6


def test_resnet8_from_its_keras_file(reference, shared):
    path = shared / "models/resnet8_cifar10.h5"
    data, test = split(reference, "resnet8", 256, 256)
    result, converted = qc.quantize(path, data), qc.convert(path)
    want, got = (run(proto, test, True)[0].argmax(1) for proto in (converted, result.model))
    assert np.mean(want == got) > 0.97
    assert not result.report.float_layers
    assert result.model.ByteSize() <= 0.28 * path.stat().st_size


def test_mobilenet_vww96_from_its_keras_file(reference, shared):

    files = sorted((shared / "data/imagenet/calibration").glob("*.jpg"))[:96]
    pixels = np.stack([np.asarray(Image.open(file).convert("RGB").resize((96, 96))) for file in files])
    result = qc.quantize(shared / "models/mobilenet_vww96.h5", pixels.astype(np.float32) / 255)
    assert result.report.sqnr_db > 25
    assert not result.report.float_layers
