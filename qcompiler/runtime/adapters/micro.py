"""The interpreter of LiteRT for Microcontrollers, with its reference kernels.

It runs in a process of its own, since it aborts on what it cannot do, and tells why only on its standard error.
"""

from __future__ import annotations

import contextlib
import pickle
import re
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from qcompiler.errors import ModelError, brief
from qcompiler.ir.model import Array
from qcompiler.runtime.adapters.base import Adapter, Placement
from qcompiler.runtime.adapters.flatbuffer import Flatbuffer

_MOST_PRODUCTS = 1e9  # the reference kernels take some seconds for them


class Micro(Adapter):
    extra, title = "micro", "LiteRT for Microcontrollers"

    def __init__(self, file: Flatbuffer) -> None:
        self.name, self.outputs, self._file = self.title, [end.name for end in file.outputs], file
        self.most_samples = max(2, int(_MOST_PRODUCTS // max(file.products, 1)))
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - it lives as long as the process
        command = [sys.executable, "-P", str(Path(__file__).with_name("micro_process.py"))]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log)
        weakref.finalize(self, _stop, self._process, self._log)
        self._ask((file.content, len(file.outputs)), "load")

    def _ask(self, request: object, verb: str) -> Any:
        assert self._process.stdin is not None and self._process.stdout is not None
        try:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError) as error:
            status, lines = self._process.wait(), self._printed().splitlines()
            said = [line for line in lines if not line.startswith(("[Recording", "Traceback", " "))]
            reason = brief(Exception(" ".join(said))) if said else f"it stopped with status {status}"
            raise ModelError(f"{self.title} cannot {verb} the model: {reason}") from error

    def _printed(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace")

    def run(self, feeds: Mapping[str, Array]) -> list[Array]:
        results = self._ask([end.encoded(feeds[end.name]) for end in self._file.inputs], "run")
        return [end.decoded(result) for end, result in zip(self._file.outputs, results, strict=True)]

    def placement(self, feeds: Mapping[str, Array]) -> Placement:
        arena = re.search(r"Arena allocation total (\d+) bytes", self._printed())
        return Placement(self._file.float_ops, arena_bytes=int(arena[1]) if arena else None)


def _stop(process: subprocess.Popen[bytes], log: IO[bytes]) -> None:
    with contextlib.suppress(OSError), process, log:
        process.kill()
