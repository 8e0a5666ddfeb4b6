"""The process that `micro.py` starts. It reads a model and then lists of inputs, and answers each with outputs."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys

_ARENA_BYTES = 1 << 29  # only the part in use is touched


def serve() -> None:
    from tflite_micro.python.tflite_micro import runtime

    requests, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # the interpreter prints to both
    content, count = pickle.load(requests)
    interpreter = runtime.Interpreter.from_bytes(content, arena_size=_ARENA_BYTES)
    interpreter.print_allocations()
    outputs: list[object] = []
    with contextlib.suppress(EOFError):
        while True:
            pickle.dump(outputs, answers)
            answers.flush()
            for index, array in enumerate(pickle.load(requests)):
                interpreter.set_input(array, index)
            interpreter.invoke()
            outputs = [interpreter.get_output(index) for index in range(count)]


if __name__ == "__main__":
    serve()
