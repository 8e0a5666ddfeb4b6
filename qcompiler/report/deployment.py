"""What a runtime other than ONNX Runtime made of a result, and the report of `export`."""

from __future__ import annotations

from collections.abc import Mapping

from qcompiler.measure.tally import OutputQuality
from qcompiler.report.records import MOST_LINES, Record, Rows
from qcompiler.report.tables import labelled, milliseconds, size
from qcompiler.runtime.adapters.flatbuffer import End

_MOST_OPS = 8


class Deployment(Record):
    runtime: str
    samples: int  # that it ran
    outputs: tuple[OutputQuality, ...]  # on those
    float_ops: dict[str, int] | None = None  # by the runtime's own names. None, here and below, does not apply to it.
    cpu_ops: dict[str, int] | None = None  # that an accelerator leaves to the CPU
    partitions: int | None = None  # the pieces that run on the accelerator
    arena_bytes: int | None = None  # the working memory that a microcontroller must set aside
    input_tensors: tuple[End, ...] = ()  # of a .tflite file
    output_tensors: tuple[End, ...] = ()
    file_bytes: int | None = None  # of an exported file

    def _figures(self) -> list[str]:
        """The worst output first."""
        worst = sorted(self.outputs, key=lambda output: output.worst_channels_db or 0)[:MOST_LINES]
        return [f"'{output.name}': {', '.join(output.figures)}" for output in worst]

    def _kernels(self) -> Rows:
        if self.cpu_ops is not None:
            left = f"left to the CPU: {_counted(self.cpu_ops)}" if self.cpu_ops else "nothing is left to the CPU"
            yield "Kernels", f"{self.partitions} partition{'s' * (self.partitions != 1)} on the NPU; {left}"
        elif self.float_ops is not None:
            yield "Kernels", f"in float: {_counted(self.float_ops)}" if self.float_ops else "no op computes in float"
        if self.arena_bytes is not None:
            yield "Arena", f"{size(self.arena_bytes)} ({self.arena_bytes} bytes), with the reference kernels"

    def _interface(self) -> Rows:
        yield from (("Input", str(end)) for end in self.input_tensors)
        yield from (("Output", str(end)) for end in self.output_tensors)


def _counted(ops: Mapping[str, int]) -> str:
    ranked = sorted(ops.items(), key=lambda item: -item[1])
    rest = sum(count for _, count in ranked[_MOST_OPS:])
    return ", ".join(f"{count} {name}" for name, count in ranked[:_MOST_OPS]) + f" and {rest} more" * bool(rest)


class Export(Deployment):
    """What `export` wrote, and how closely that follows the model that it was given."""

    made_up: bool  # whether the samples were
    latency_ms: float | None = None  # of one sample
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    def _rows(self) -> Rows:
        samples = f"{self.samples} {'made-up ' * self.made_up}sample{'s' * (self.samples > 1)}"
        yield "Checked", f"{self.runtime} against the ONNX model on {samples}"
        yield from (("Quality", text) for text in self._figures())
        yield "Size", size(self.file_bytes or 0)
        if self.latency_ms is not None:
            yield "Latency", f"{milliseconds(self.latency_ms)} on one thread here"
        yield from self._kernels()
        yield from self._interface()
        yield from (("Note", text) for text in self.notes)
        yield from (("Warning", text) for text in self.warnings)

    def __str__(self) -> str:
        return labelled(self._rows())
