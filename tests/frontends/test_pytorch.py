import collections
import logging

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import qcompiler as qc
from qcompiler.errors import DataError, ModelError
from qcompiler.frontends import dynamo, pytorch
from qcompiler.frontends.torch_module import bind, named_tensors

IMAGES = np.random.default_rng(0).normal(size=(3, 3, 8, 8)).astype(np.float32)
ROWS = IMAGES[:, 0, 0, :4].copy()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(4, 4, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(4)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        return self.relu(self.relu(self.bn1(self.conv1(x))) - x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Conv2d(3, 4, 3)
        self.layer1 = nn.Sequential(Block())
        self.drop = nn.Dropout()
        self.fc = nn.Linear(4, 5)
        self.layer1[0].bn1.running_mean.normal_()

    def forward(self, image):
        return self.fc(self.drop(self.layer1(self.stem(image)).mean((2, 3))))


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def data(*arrays, **named):
    return lambda specs: (
        {spec.name: array for spec, array in zip(specs, arrays, strict=True)}
        if specs
        else named or {str(index): array for index, array in enumerate(arrays)}
    )


def run(model, *arrays):
    feeds = {value.name: array for value, array in zip(model.graph.input, arrays, strict=True)}
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)


def dims(value):
    return [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]


def assert_matches(model, module, array):
    np.testing.assert_allclose(run(model, array)[0], module(torch.from_numpy(array)).detach(), atol=1e-5)


def saved(tmp_path, module, array, **options):
    torch.export.save(torch.export.export(module, (torch.from_numpy(array),), **options), tmp_path / "model.pt2")
    return tmp_path / "model.pt2"


def test_a_module_keeps_batch_norm_and_its_paths_and_is_left_alone(capfd):
    net = Net().double()
    net.stem.eval()
    before = {name: (tensor.data_ptr(), tensor.clone()) for name, tensor in net.state_dict().items()}
    model = pytorch.convert(net, data(IMAGES[:1].astype(np.float64)))

    assert capfd.readouterr() == ("", "")
    assert net.training and net.drop.training and not net.stem.training
    for name, tensor in net.state_dict().items():
        assert tensor.data_ptr() == before[name][0] and torch.equal(tensor, before[name][1])
    onnx.checker.check_model(model, full_check=True)
    nodes = {node.name: node for node in model.graph.node}
    assert len(nodes) == len(model.graph.node)
    expected = {"layer1.0.conv1": "Conv", "layer1.0.bn1": "BatchNormalization", "layer1.0/Sub": "Sub", "fc": "Gemm"}
    assert {name: nodes[name].op_type for name in expected} == expected
    assert [(entry.key, entry.value) for entry in nodes["layer1.0/Sub"].metadata_props] == [
        ("qcompiler.scope", "layer1.0"),
        ("qcompiler.modules", "Sequential/Block"),
    ]
    assert nodes["fc"].input[1] == "fc.weight"
    assert [(value.name, dims(value)) for value in (*model.graph.input, *model.graph.output)] == [
        ("image", ["batch", 3, 8, 8]),
        ("output", ["batch", 5]),
    ]
    assert all(not name.startswith("_") for name in nodes)
    assert b".py" not in model.SerializeToString()
    assert_matches(model, net.float().eval(), IMAGES)


def test_a_sequence_model_takes_keywords_and_names_its_outputs():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(10, 8)
            self.encoder = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
            self.lstm = nn.LSTM(8, 4, batch_first=True)

        def forward(self, ids, scale=2.0, mask=None):
            tags = self.lstm(self.encoder(self.embed(ids) * scale, src_key_padding_mask=mask))[0]
            return {"tags": tags, "nothing": None, "again": tags, "ids": ids}

    torch.manual_seed(0)
    tagger, ids = Tagger().eval(), np.arange(15).reshape(5, 3) % 10
    model = pytorch.convert(tagger, data(mask=ids[:2] % 3 == 2, ids=ids[:2]))
    assert [value.name for value in model.graph.input] == ["mask", "ids"]
    assert [value.name for value in model.graph.output] == ["tags", "again", "ids_1"]
    assert dims(model.graph.output[0]) == ["batch", 3, 4]
    assert {node.name: node.op_type for node in model.graph.node}["lstm"] == "LSTM"
    assert "encoder.linear1/weight" in [weight.name for weight in model.graph.initializer]
    expected = tagger(torch.from_numpy(ids), mask=torch.from_numpy(ids % 3 == 2))["tags"].detach()
    np.testing.assert_allclose(run(model, ids % 3 == 2, ids)[1], expected, atol=1e-5)


def test_a_hard_coded_batch_size_is_kept_with_a_warning(caplog):
    with caplog.at_level(logging.WARNING, "qcompiler"):
        model = pytorch.convert(Calls(lambda x: x.view(8, 2, 2).sum(1)), data(ROWS))
    assert dims(model.graph.input[0]) == [8, 4]
    assert "the batch size is fixed at 8" in caplog.text


def test_a_bare_squeeze_does_not_fix_the_batch_size():
    module = nn.Sequential(Calls(lambda x: x.mean((2, 3), keepdim=True).squeeze()), nn.Linear(3, 2))
    assert_matches(pytorch.convert(module, data(IMAGES[:1])), module, IMAGES)


@pytest.mark.parametrize(("op", "wrong", "module"), [("Sub", "Add", "layer1.0"), ("Relu", "Abs", "layer1.0.relu")])
@pytest.mark.parametrize("exported", [False, True])
def test_a_mismatch_names_the_module(monkeypatch, op, wrong, module, exported):
    def broken(*args, translate=dynamo.translate):
        model = translate(*args)
        next(node for node in model.graph.node if node.op_type == op).op_type = wrong
        return model

    monkeypatch.setattr(dynamo, "translate", broken)
    source = torch.export.export(Net().eval(), (torch.from_numpy(IMAGES),)) if exported else Net()
    with pytest.raises(ModelError, match=f"first in module '{module}':"):
        pytorch.convert(source, data(IMAGES))


def test_errors_name_their_cause():
    with pytest.raises(DataError, match="Pass data too"):
        pytorch.convert(Net(), None)
    with pytest.raises(DataError, match=r"module 'stem' fails on the input 'image' float32\[3, 8, 8, 3\]"):
        pytorch.convert(Net(), data(IMAGES.transpose(0, 2, 3, 1)))
    with pytest.raises(ModelError, match="cannot export module '1'"):
        pytorch.convert(nn.Sequential(nn.ReLU(), Calls(lambda x: x if x.sum() > 0 else -x)), data(ROWS))
    with pytest.raises(ModelError, match="no values yet"):
        pytorch.convert(nn.Linear(4, 2, device="meta"), data(ROWS))


@pytest.mark.parametrize(
    ("forward", "keys", "names", "arguments"),
    [
        (lambda a, b=0: 0, ["0", "1"], ["a", "b"], ([0, 1], {})),
        (lambda a, b: 0, ["left", "right"], ["left", "right"], ([0, 1], {})),
        (lambda a, b=0, c=0: 0, ["c", "image"], ["c", "image"], ([], {"c": 0, "a": 1})),
        (lambda a=0, b=0, **more: 0, ["a", "other"], ["a", "other"], ([], {"a": 0, "other": 1})),
        (lambda a, /, b: 0, ["b", "a"], ["b", "a"], ([1], {"b": 0})),
        (lambda *all: 0, ["0", "1"], ["input", "input_1"], ([0, 1], {})),
        (lambda batch: 0, ["a", "b"], ["a", "b"], ([{"a": 0, "b": 1}], {})),
    ],
)
def test_keys_are_matched_to_parameters(forward, keys, names, arguments):
    module = nn.Module()
    module.forward = forward
    found, arrange = bind(module, keys)
    assert (found, arrange([0, 1])) == (names, arguments)


@pytest.mark.parametrize(
    ("keys", "message"),
    [(["ids", "mask", "tipe"], "Did you mean 'type'"), (["ids"], "no 'mask'"), (list("0123"), "takes 3 input")],
)
def test_keys_that_do_not_fit_are_refused(keys, message):
    module = nn.Module()
    module.forward = lambda ids, mask, type=None: 0
    with pytest.raises(DataError, match=message):
        bind(module, keys)


def test_outputs_are_named_by_their_fields():
    x = torch.zeros(1)
    pair = collections.namedtuple("Pair", "boxes levels")(x, [x, x])
    assert [name for name, _ in named_tensors((x, pair, 3))] == ["output", "boxes", "levels.0", "levels.1"]


@pytest.mark.parametrize("shapes", [None, ({0: torch.export.Dim("n")},)])
def test_a_pt2_file_has_a_dynamic_batch_however_it_was_exported(tmp_path, shapes):
    net = Net().eval()
    model = pytorch.convert(saved(tmp_path, net, IMAGES[:2], dynamic_shapes=shapes), None)
    assert (model.graph.input[0].name, dims(model.graph.input[0])) == ("image", ["batch", 3, 8, 8])
    assert {node.name: node.op_type for node in model.graph.node}["layer1.0.bn1"] == "BatchNormalization"
    assert_matches(model, net, IMAGES)


def test_a_program_keeps_its_other_dynamic_axes():
    module, shapes = nn.Linear(8, 2), ({1: torch.export.Dim("steps")},)
    model = pytorch.convert(torch.export.export(module, (torch.ones(2, 5, 8),), dynamic_shapes=shapes), None)
    assert_matches(model, module, IMAGES[0])


def test_a_pt2_file_with_its_size_baked_in_stays_fixed(tmp_path, caplog):
    module = Calls(lambda x: x / x.shape[0] + x.mean(0))
    model = pytorch.convert(saved(tmp_path, module, ROWS[:2]), data(ROWS))
    assert dims(model.graph.input[0]) == [2, 4]
    assert "fixed at 2" in caplog.text
    assert_matches(model, module, ROWS[1:])


def test_a_pt2_file_in_training_mode_is_refused(tmp_path):
    with pytest.raises(ModelError, match="training mode"):
        pytorch.convert(saved(tmp_path, Net(), IMAGES), None)


class Masked(nn.Module):
    def forward(self, x, mask, y, scale=2):
        return (x if mask is None else x * mask) * (scale or 1) - y


@pytest.mark.parametrize(
    ("keys", "nones", "scale"),
    [(["y", "x"], ["mask", "labels"], 2), (["x", "y"], ["mask", "scale"], 1), (["0", "2"], ["1", "3", "4"], 1)],
)
def test_none_is_passed_where_forward_has_a_place_for_it(keys, nones, scale):
    names, arrange = bind(module := Masked(), keys, nones)
    args, kwargs = arrange([torch.tensor({"x": 5.0, "y": 3.0}[name]) for name in names])
    assert module(*args, **kwargs) == 5 * scale - 3


def test_a_batch_with_none_in_it():
    proto = qc.convert(Masked(), [(ROWS, None, ROWS + 1)] * 2)
    assert [each.name for each in proto.graph.input] == ["x", "y"]
    got = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"x": ROWS, "y": ROWS + 1})[0]
    np.testing.assert_allclose(got, ROWS - 1, atol=1e-6)
