import numpy as np
import pytest
import torch

import qcompiler as qc
from qcompiler.fitting import runner
from qcompiler.interpreter.ends import End
from qcompiler.interpreter.interpreter import Interpreter
from qcompiler.ir import serialize
from qcompiler.job.opening import open_job
from qcompiler.training.refinement.centring import Centring
from qcompiler.training.refinement.collage import Collage
from qcompiler.training.refinement.descent import Descent, curvatures
from qcompiler.training.refinement.distance import Distance
from qcompiler.training.refinement.student import Student
from tests.graphs import model, samples


@pytest.fixture(scope="module")
def planned():
    proto = model("g (float[N,64] x) => (float[N,8] y) { y = Gemm(x, w, b) }", w=(64, 8), b=8)
    feeds = {"x": samples(proto, 128)["x"] * np.linspace(0.5, 2, 64, dtype=np.float32) + 3}
    options = {"weight_bits": 4, "activation_bits": 16, "target": "qnn-htp", "passes": {"balance_channels": False}}
    program, context = open_job(proto, feeds, qc.Config(**options))
    runner.run(qc.default_pipeline(**options), program, context)
    return program, {"x": torch.from_numpy(feeds["x"])}


@pytest.fixture
def student(planned):
    student = Student(planned[0], True, 1, torch.device("cpu"))
    for parameters in student.learned.groups().values():
        for parameter in parameters:
            parameter.requires_grad_()
    return student


def descended(weight, offsets, noise):
    """The moves made on the loss ½ Σ (move − offset)², with noisy gradients."""
    start, random = weight.levels.detach().clone(), torch.Generator().manual_seed(0)
    descent = Descent({weight: weight.by_row(torch.ones_like(start))})
    for _ in range(2000):
        weight.levels.grad = (
            weight.levels.detach() - start - offsets + noise * torch.randn(start.shape, generator=random)
        )
        descent.step()
    return weight.levels.detach() - start


def test_an_integer_moves_only_if_the_whole_step_pays(student):
    (weight,) = student.weights.values()
    offsets = torch.from_numpy(np.random.default_rng(0).choice([-0.9, -0.3, 0.3, 0.9], weight.levels.shape)).float()
    offsets *= weight.levels.detach().abs() < 7
    assert torch.equal(descended(weight, offsets, 0.2), offsets.round())


def test_gradients_that_are_all_noise_move_next_to_nothing(student):
    (weight,) = student.weights.values()
    assert descended(weight, 0, 5).abs().mean() < 0.01  # a quarter of the mean slopes exceed half the curvature


def test_probes_find_the_curvature_of_the_loss(planned, student):
    (weight,), feeds = student.weights.values(), planned[1]
    wanted = student.module.run(feeds, ["y"])["y"].detach()
    distance = Distance([End("y")], {"y": wanted}, torch.device("cpu"))

    def probes():
        for seed in range(200):
            weight.levels.grad = None
            distance.probe(student.module.run(feeds, ["y"]), np.arange(128), [seed]).backward()
            yield

    exact = 2 * weight.scale().detach()[:, None] ** 2 * feeds["x"].square().mean(0) / (8 * wanted.square().mean())
    np.testing.assert_allclose(curvatures([weight], probes())[weight], exact, rtol=0.3)


def test_the_bias_keeps_the_mean_of_the_output_when_integers_and_scales_move(planned, student):
    (weight,), (program, feeds) = student.weights.values(), planned
    centring = Centring(student, Interpreter(serialize.write(program).to_proto()), feeds)
    centring.attach([optimizer := torch.optim.SGD([weight.levels, weight.log2_gain], 1.0)])
    (before := student.module.run(feeds, ["y"])["y"]).mean().backward()
    centring.centre_gradients()
    assert weight.levels.grad.abs().max() < 0.01 * weight.scale().min()  # no weight can change the mean now
    student.learned.biases["b"].grad.zero_()
    weight.levels.grad, weight.log2_gain.grad = torch.zeros_like(weight.levels), torch.full_like(weight.log2_gain, 0.2)
    weight.levels.grad[0] = weight.levels.grad[:, 0] = 1
    optimizer.step()
    change = (student.module.run(feeds, ["y"])["y"] - before).detach()
    assert change.mean(0).abs().max() < 0.05 * change.std()


@pytest.mark.parametrize("shape", [(32, 3, 12, 16), (32, 12, 16, 3)])
def test_a_collage_depends_on_its_own_draw_alone_and_keeps_the_range_of_each_colour(shape):
    colours = torch.tensor([0.0, 10, 20]).view(-1, *[1, 1] * (shape[1] == 3))
    images, draws = torch.rand(shape, generator=torch.Generator().manual_seed(0)) + colours, np.linspace(0.01, 0.99, 32)
    collage, original = Collage(images), images.clone()
    made = collage(images, images.flip(0), draws)
    assert torch.equal(images, original) and (made != images).flatten(1).any(1).float().mean() > 0.8
    assert (made - colours).min() >= 0 and (made - colours).max() <= 1.001
    assert torch.equal(collage(images[5:9], images.flip(0)[5:9], draws[5:9]), made[5:9])
