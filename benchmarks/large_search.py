"""Time the scheduler and the solver on a graph of many weighted layers.

    python benchmarks/large_search.py [LAYERS]

The graph is a chain of blocks with four branches each, written in the order that takes the most memory. Costs are
random, over four orders of magnitude. Every weight and activation may have any width from 2 to 8 bits.
"""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import qcompiler as qc
from qcompiler.fitting import runner
from qcompiler.job.counting import ledger_of, reordered
from qcompiler.job.opening import open_job
from qcompiler.passes.canonicalize import Canonicalize
from qcompiler.passes.place import Place
from qcompiler.resources.limits import limits
from qcompiler.search import search_space
from qcompiler.search.choices import Choices
from qcompiler.search.solver import solve

WIDTH, ROWS, BRANCHES = 16, 512, 4
BUDGETS = ("weights=4bits", "activations=60%", "total=60%", "bops=40%", "activations=60%,total=60%,bops=40%")


def network(layers: int, random: np.random.Generator) -> onnx.ModelProto:
    nodes, weights, x = [], [], "x"

    def layer(source: str, rows: int, columns: int) -> str:
        name = f"t{len(weights)}"
        weights.append(numpy_helper.from_array(np.float32(random.normal(size=(rows, columns)) / rows), f"{name}_w"))
        nodes.append(helper.make_node("MatMul", [source, f"{name}_w"], [name]))
        return name

    while len(weights) < layers:
        wide = [(layer(x, WIDTH, size), size) for size in random.integers(8, 97, BRANCHES).tolist()]
        narrow = [layer(name, size, WIDTH) for name, size in wide]
        nodes.append(helper.make_node("Sum", [x, *narrow], [x := f"sum{len(weights)}"]))
    ends = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", ROWS, WIDTH])] for name in ("x", x))
    graph = helper.make_graph(nodes, "large", *ends, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


@contextlib.contextmanager
def timed(what: str) -> Iterator[None]:
    start, used = time.perf_counter(), time.process_time()
    yield
    print(f"{what:44}{time.perf_counter() - start:6.1f} s ({time.process_time() - used:.1f} s of CPU)", flush=True)


def main(layers: int) -> None:
    random = np.random.default_rng(0)
    config = qc.Config(target="pot", weight_bits="2-8", activation_bits="2-8", budget="total=100%")
    program, context = open_job(network(layers, random), None, config)
    context = runner.run([Canonicalize(), Place()], program, context)
    with timed(f"schedule {len(program.plan.of('weight'))} layers"):
        given = ledger_of(program, context)
        ledger = reordered(program, context, given, given.uniform(8))
    print(f"  peak at 8 bits: {max(given.cuts())} bytes as given, {max(ledger.cuts())} scheduled")
    with timed("list the choices"):
        choices = Choices(ledger, search_space.options(program, context))
    costs = 10 ** random.uniform(-6, -2, len(choices.keys))[choices.owners] * 4.0**-choices.bits
    for text in BUDGETS:
        wanted = limits(qc.Config(budget=text).budget or qc.Budget(), ledger)
        with timed(f"solve {text}"):
            pick = solve(choices, costs, wanted)
        if pick is None or any(each.of(ledger.count(choices.chosen(pick))) > each.limit for each in wanted):
            sys.exit(f"no solution within {text}")
        uniform = min(costs[list(each)].sum() for each in choices.uniforms(wanted))
        print(f"  {costs[list(pick)].sum() / uniform:.2%} of the cost of the best uniform widths")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 2000)
