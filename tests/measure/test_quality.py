import numpy as np
import pytest

from qcompiler.data import InputSpec, open_data
from qcompiler.ir.model import Model
from qcompiler.measure.quality import Reference, Scorecard
from qcompiler.measure.readings import reading_of
from qcompiler.runtime.session import Session
from tests.graphs import model

X = np.random.default_rng(0).uniform(0.1, 1, (32, 7)).astype(np.float32)
BOXES_AND_SCORES = np.array([640] * 4 + [1] * 3, np.float32)


def session(gain, tail="y = Identity(m)", output="float[N,7]"):
    return Session(Model.from_proto(model(f"g (float[N,7] x) => ({output} y) {{ m = Mul(x, k) {tail} }}", k=gain)))


def compared(float_session, other):
    data = open_data(X).bind([InputSpec("x", np.dtype(np.float32), ("N", 7))])
    return Reference(float_session, data, 8).compare(other)


def test_an_error_of_one_percent_is_40_db():
    (output,) = compared(session(1.0), session(1.01)).outputs
    assert output.sqnr_db == pytest.approx(40, abs=0.01)
    assert output.agreement == 100


def test_lost_scores_show_beside_good_boxes():
    quality = compared(session(BOXES_AND_SCORES), session(BOXES_AND_SCORES * (BOXES_AND_SCORES > 1)))
    assert quality.outputs[0].sqnr_db > 50
    assert quality.worst_db == pytest.approx(0, abs=0.01)


def test_nan_is_the_worst_result_not_a_good_one():
    assert compared(session(1.0), session(float("nan"))).worst_db < -100


def test_integer_outputs_are_compared_for_equality():
    argmax = {"tail": "y = ArgMax<axis=1>(m)", "output": "int64[N,1]"}
    without_first = np.array([0] + [1] * 6, np.float32)
    quality = compared(session(1.0, **argmax), session(without_first, **argmax))
    assert quality.outputs[0].agreement == pytest.approx(100 * np.mean(X.argmax(1) != 0))


@pytest.mark.parametrize(
    ("output", "labels", "want"),
    [
        ([[0.1, 0.9], [0.8, 0.2]], [1, 1], 50),
        ([[0.1, 0.9], [0.8, 0.2]], [[0, 1], [1, 0]], 100),
        ([[0.7], [0.2]], [1, 0], 100),
        ([[-3.0], [0.2]], [0, 1], 100),
        ([[0.1, 0.9], [0.8, 0.2]], [0.5, 0.25], None),
    ],
)
def test_top1_reads_the_usual_forms(output, labels, want):
    output, labels = np.array(output), np.array(labels)
    card = Scorecard([reading_of("y", [output], labels)])
    card.update([output], [output], 2, labels)
    assert card.result().score == want
