from dataclasses import dataclass

import pytest

import qcompiler as qc
from qcompiler.ir.plan import Slot
from qcompiler.ir.quantizer import Format
from tests.graphs import apply, model, samples


@dataclass(frozen=True)
class Faulty(qc.Pass):
    fault: str

    def run(self, program, context):
        if self.fault == "slot":
            program.plan.slots["ghost"] = Slot("ghost", "activation", Format())
        else:
            next(program.nodes("Relu")).op = self.fault


@pytest.mark.parametrize(
    ("fault", "message"), [("slot", "'ghost'"), ("Add", "not valid"), ("Abs", "computes something else")]
)
def test_a_fault_is_pinned_on_its_pass(fault, message):
    before = model("g (float[N,4] x) => (float[N,4] y) { p = MatMul(x, w)  y = Relu(p) }", w=(4, 4))
    with pytest.raises(qc.VerificationError, match=f"after the pass 'faulty', .*{message}"):
        apply(Faulty(fault), before, samples(before))
