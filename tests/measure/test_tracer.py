from dataclasses import replace

import numpy as np
import pytest

import qcompiler as qc
from qcompiler.config import resolve
from qcompiler.fitting import runner
from qcompiler.job.opening import open_job
from qcompiler.measure import tracer
from qcompiler.qdq.emit import emit
from qcompiler.runtime import slices
from qcompiler.runtime.session import Session
from tests.graphs import model, samples, sqnr
from tests.networks import residual

WITH_A_SEQUENCE = """g (float[N,4] x) => (float[N,4] y, float[N,4] early) {
    a = MatMul(x, w1)
    early = Tanh(a)
    s = SequenceConstruct(a, x)
    b = MatMul(a, w2)
    t = SequenceInsert(s, b)
    c = ConcatFromSequence<axis=1>(t)
    y = MatMul(c, w3) }"""
WITH_A_BRANCH = """g (float[N,4] x) => (float[N,4] y) {
    a = MatMul(x, w1)
    total = ReduceSumSquare<keepdims=0>(a)
    some = Greater(total, zero)
    c = If(some) <
        then_branch = t () => (float[N,4] p) { h = MatMul(a, w2)  r = Relu(h)  p = MatMul(r, w3) },
        else_branch = e () => (float[N,4] q) { q = Neg(a) }>
    y = Add(c, x) }"""
NETWORKS = {
    "residual": residual,
    "sequence": lambda: model(WITH_A_SEQUENCE, w1=(4, 4), w2=(4, 4), w3=(12, 4)),
    "branch": lambda: model(WITH_A_BRANCH, w1=(4, 4), w2=(4, 4), w3=(4, 4), zero=0.0),
}


def fitted(proto, **options):
    program, job = open_job(proto, samples(proto, 16), config := resolve(None, options))
    runner.run(qc.default_pipeline(config), program, job)
    return program


@pytest.mark.parametrize("name", NETWORKS)
def test_a_trace_gives_what_the_whole_model_would(name):
    program, feeds = fitted(proto := NETWORKS[name](), weight_bits=4), samples(proto, 3, seed=4)
    names = [slot.tensor for slot in program.plan.of("activation", "weight")]
    outputs = [tensor.name for tensor in program.graph.outputs]
    traced, floats = tracer.Tracer(program, [feeds], outputs), Session(emit(program, only=())).run(feeds)
    for only in [*([each] for each in names), names[:2], names[-2:], names[::2], names]:
        ((moved,),) = traced.trace([program.plan.only(only)])
        whole = Session(emit(program, only=only), "exact").run(feeds)
        for output, still, want in zip(outputs, floats, whole, strict=True):
            assert sqnr(want, moved.get(output, still)) > min(100, sqnr(want, still) + 20), only


def test_variants_share_a_session_that_holds_only_what_follows(monkeypatch):
    program, built = fitted(proto := NETWORKS["sequence"]()), []
    monkeypatch.setattr(slices, "Session", lambda part, *a, **k: built.append(part) or Session(part, *a, **k))
    plan = program.plan.only(["w3"])
    zeroed = replace(plan, slots={"w3": replace(plan.slots["w3"], integers=np.zeros((12, 4), np.int8))})
    ((first, second),) = tracer.Tracer(program, [samples(proto, 2)], ["early", "y"]).trace([plan, zeroed])
    assert list(first) == list(second) == ["y"]
    assert np.ptp(first["y"], axis=0).all()
    assert not np.ptp(second["y"], axis=0).any()  # only the bias is left
    after, _ = built
    assert [node.op_type for node in after.proto.graph.node] in (["Gemm"], ["MatMul", "Add"])
