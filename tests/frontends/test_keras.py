import json

import keras
import numpy as np
import pytest
import torch
from keras import layers, ops

from qcompiler.errors import DataError, ModelError
from qcompiler.frontends import keras as frontend
from qcompiler.frontends.keras import rules
from qcompiler.frontends.naming import scope_of
from qcompiler.ir.serialize import modules_of
from tests.frontends.keras_checks import (
    assert_same,
    check,
    convert,
    data,
    dims,
    functional,
    normal,
    op_types,
    run,
    shaken,
)

IMAGES, ROWS = normal(3, 6, 6, 3), normal(3, 4)


def built(model, *arrays):
    keras.utils.set_random_seed(0)
    model(*arrays)
    return shaken(model)


def nodes(model):
    return [(node.name, node.op_type, scope_of(node)) for node in model.graph.node]


def small_cnn():
    stack = [
        keras.Input((6, 6, 3), name="pixels"),
        layers.Rescaling(0.5, name="scale"),
        layers.ZeroPadding2D(name="pad"),
        layers.Conv2D(4, 3, strides=2, name="conv"),
        layers.BatchNormalization(name="norm"),
        layers.ReLU(6, name="relu"),
        layers.Flatten(name="flat"),
        layers.BatchNormalization(name="again"),
        layers.Dropout(0.5),
        layers.Dense(5, activation="softmax", name="head"),
    ]
    keras.utils.set_random_seed(0)
    return shaken(keras.Sequential(stack))


def test_a_sequential_model_keeps_its_names_and_has_one_transpose(capfd):
    model = small_cnn()
    config, call = json.dumps(model.get_config()), keras.Operation.__call__
    converted = frontend.convert(model, None)
    assert capfd.readouterr() == ("", "")
    assert [(name, op) for name, op, _ in nodes(converted)] == [
        *(("Transpose", "Transpose"), ("scale", "Mul"), ("pad", "Pad"), ("conv", "Conv")),
        *(("norm", "BatchNormalization"), ("relu", "Clip"), ("flat", "Flatten")),
        *(("again", "BatchNormalization"), ("head", "Gemm"), ("head/Softmax", "Softmax")),
    ]
    edges = [(value.name, dims(value)) for value in (*converted.graph.input, *converted.graph.output)]
    assert edges == [("pixels", ["batch", 6, 6, 3]), ("head", ["batch", 5])]
    assert_same(converted, model, IMAGES)
    assert json.dumps(model.get_config()) == config and keras.Operation.__call__ is call
    assert frontend.convert(model, None) == converted


def test_nested_models_and_shared_layers():
    inner = keras.Sequential([layers.Conv2D(3, 1, name="conv"), layers.Conv2D(3, 1, name="only")], name="inner")
    x = keras.Input((6, 6, 3))
    outer = keras.Model(x, inner(x), name="outer")
    left, right = keras.Input((6, 6, 3), name="left"), keras.Input((6, 6, 3), name="right")
    total = layers.Add(name="sum")([outer(left), layers.Conv2D(3, 1, name="conv")(outer(right))])
    model = shaken(keras.Model({"left": left, "right": right}, {"total": total, "same": left}))
    calls = len(inner.layers[0]._inbound_nodes)

    converted = frontend.convert(model, None)
    assert len(inner.layers[0]._inbound_nodes) == calls
    found = {name: scope for name, op, scope in nodes(converted) if op == "Conv"}
    assert found == {
        **dict.fromkeys(["outer.inner.conv", "outer.inner.conv/Conv"], "outer.inner.conv"),
        **dict.fromkeys(["only", "only/Conv"], "outer.inner.only"),
        "conv": "conv",
    }
    classes = {scope_of(node): modules_of(node) for node in converted.graph.node}
    assert (classes["outer.inner.only"], classes["sum"]) == (("Functional", "Sequential", "Conv2D"), ("Add",))
    assert len(converted.graph.initializer) == 6
    assert [value.name for value in converted.graph.output] == ["same", "total"]
    expected = ops.convert_to_numpy(model({"left": IMAGES, "right": -IMAGES})["total"])
    np.testing.assert_allclose(run(converted, IMAGES, -IMAGES)[1], expected, atol=1e-5)


class Subclassed(keras.Model):
    def __init__(self, middle):
        super().__init__()
        self.middle = middle
        self.conv, self.norm = layers.Conv2D(3, 3, padding="same", name="conv"), layers.BatchNormalization(name="norm")
        self.second, self.head = layers.Conv2D(2, 1, name="second"), layers.Dense(2, name="head")

    def call(self, image, training=False):
        x = self.second(self.middle(self.norm(self.conv(image), training=training)) + image)
        return self.head(ops.reshape(x, (ops.shape(x)[0], -1)))


@pytest.mark.parametrize(("middle", "spliced"), [(ops.tanh, []), (torch.tanh, ["Subclassed"])])
def test_a_subclassed_model_keeps_its_layers_even_if_it_calls_torch(middle, spliced):
    converted = convert(built(Subclassed(middle), IMAGES), IMAGES, spliced=spliced)
    assert [(name, op) for name, op, scope in nodes(converted) if scope] == [
        *(("conv", "Conv"), ("norm", "BatchNormalization"), ("second", "Conv"), ("head", "Gemm"))
    ]
    assert op_types(converted).count("Transpose") == 1 + len(spliced)
    assert (converted.graph.input[0].name, dims(converted.graph.output[0])) == ("image", ["batch", 2])


@pytest.mark.parametrize("form", ["dict", "list", "arguments"])
def test_a_subclassed_model_gets_its_inputs_in_the_form_that_it_takes(form):
    calls = {
        "dict": lambda self, inputs: inputs["a"] - inputs["b"],
        "list": lambda self, inputs: inputs[0] - inputs[1],
        "arguments": lambda self, b, a: a - b,
    }
    converted = frontend.convert(type("Minus", (keras.Model,), {"call": calls[form]})(), data(a=ROWS, b=ROWS * 3.0))
    feeds = {"a": ROWS, "b": ROWS * 2}
    np.testing.assert_array_equal(run(converted, *(feeds[value.name] for value in converted.graph.input))[0], -ROWS)


def test_a_subclass_of_a_built_in_layer_is_not_taken_for_it():
    class Doubled(layers.Conv2D):
        def convolution_op(self, inputs, kernel):
            return super().convolution_op(inputs, kernel * 2)

    class Renamed(layers.Conv2D):
        def __init__(self):
            super().__init__(2, 1)

    assert op_types(check(lambda x: Renamed()(Doubled(2, 3)(x)), IMAGES))[1:-1] == ["Conv", "Add", "Conv"]


def test_a_custom_layer_with_a_mask_and_an_unknown_length_is_spliced():
    class Encoder(layers.Layer):
        def __init__(self):
            super().__init__(name="encoder")
            self.table = self.add_weight((128, 4), "uniform")
            self.attention, self.gru = layers.MultiHeadAttention(2, 2), layers.GRU(3, name="gru")

        def call(self, x, mask=None):
            x = x + ops.take(self.table, ops.arange(ops.shape(x)[1]), axis=0)
            return self.gru(self.attention(x, x, attention_mask=mask[:, None, :]), mask=mask)

    tokens = np.array([[1, 2, 0], [0, 3, 4], [5, 6, 7]], np.int32)
    model = functional(lambda x: Encoder()(layers.Embedding(8, 4, mask_zero=True)(x)), tokens, shapes=[(None,)])
    converted = convert(model, tokens, spliced=["Encoder"])
    assert ("encoder.gru", "GRU", "encoder.gru") in nodes(converted)
    assert_same(converted, model, np.tile(tokens, 2))


def test_a_wrapped_torch_module_is_spliced():
    wrapper = layers.TorchModuleWrapper(torch.nn.Linear(4, 2), output_shape=(None, 2))
    assert op_types(check(wrapper, ROWS, spliced=["TorchModuleWrapper"])) == ["Gemm"]


def test_types_and_fixed_sizes_at_the_edges_are_kept():
    x = keras.Input(batch_shape=(5, 6, 6, 3), dtype="uint8")
    model = shaken(keras.Model(x, layers.Conv2D(2, 3, dtype="mixed_float16")(layers.Rescaling(1 / 255)(x))))
    pixels = np.random.default_rng(0).integers(0, 256, (5, 6, 6, 3), np.uint8)
    converted = frontend.convert(model, data(pixels[:2]))
    assert dims(converted.graph.input[0]) == [5, 6, 6, 3]
    assert_same(converted, model, pixels, atol=5e-3)


def test_a_mismatch_names_the_layer(monkeypatch):
    monkeypatch.setitem(rules.OPERATIONS, "BatchNorm", lambda g, op, x, *weights, **more: x * 2)
    with pytest.raises(ModelError, match=r"first in layer 'norm' \(BatchNormalization\): output 'head' is off"):
        frontend.convert(small_cnn(), data(IMAGES))


def test_what_cannot_be_converted_is_named():
    class Branches(layers.Layer):
        def call(self, x):
            return x if ops.sum(x) > 0 else -x

        def compute_output_shape(self, shape):
            return shape

    with pytest.raises(ModelError, match=r"layer 'odd' \(Branches\) cannot be converted"):
        frontend.convert(functional(Branches(name="odd"), ROWS), None)
    x = keras.Input(batch_shape=(2, 3, 4))
    with pytest.raises(ModelError, match="'memory' is stateful"):
        frontend.convert(keras.Model(x, layers.GRU(2, stateful=True, name="memory")(x)), None)
    with pytest.raises(DataError, match="Pass data too"):
        frontend.convert(Subclassed(ops.tanh), None)
    with pytest.raises(DataError, match=r"fails on the input 'image' float32\[3, 4\]"):
        frontend.convert(built(Subclassed(ops.tanh), IMAGES), data(ROWS))


def test_an_application_with_squeeze_and_excitation_has_one_transpose():
    model = keras.applications.MobileNetV3Small((32, 32, 3), weights=None, classes=4, classifier_activation=None)
    converted = convert(shaken(model), normal(3, 32, 32, 3) * 50)
    assert op_types(converted).count("Transpose") == 1
    assert "Reshape" not in op_types(converted)
