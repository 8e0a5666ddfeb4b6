"""What `compare` finds. `model_dump_json` writes it, and `model_validate_json` reads it back.

Every number is finite. In decibels, 150 stands for no error at all.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

from pydantic import ConfigDict, Field

from qcompiler.measure.tally import OutputQuality
from qcompiler.report.records import Paged, Record
from qcompiler.report.run import Run
from qcompiler.report.tables import filled_table, labelled, size

_LABELS = 10  # their width
_EXACT_DB = 100.0  # above it is only the noise of float arithmetic
_MOST_LAYERS = 12  # in the text

Cause = Literal["clipping", "rounding", "scale", "changed", "saturation"]


class _Finite(Record):
    model_config = ConfigDict(allow_inf_nan=False)


class Similarity(_Finite):
    """Of a tensor to its counterpart in the float model, in the float model's units."""

    sqnr_db: float
    cosine: float
    mse: float
    mae: float
    kl: float | None = None  # in nats, between the softmaxes over channels; None for a tensor with one channel
    custom: dict[str, float] = Field(default_factory=dict)  # the user's metrics, as means over the samples


class OutputComparison(_Finite):
    name: str
    similarity: Similarity | None  # None for an integer output
    worst_channels_db: float | None
    agreement: float | None  # percent of equal predictions, or of an integer output's elements
    quality: OutputQuality | None = None  # as every command measures it


class Distribution(_Finite):
    """Counts in equal bins from `low` to `high`."""

    low: float
    high: float
    counts: tuple[int, ...]


class ActivationQuantizer(_Finite):
    """The quantizer on a layer's output, and the values that reach it, in the quantized file's units."""

    format: str
    bits: int
    range: tuple[float, float] | None  # None where the scale is computed at run time
    clipped: float  # the share of values outside the range, from 0 to 1
    histogram: Distribution | None


class WeightQuantizer(_Finite):
    tensor: str
    format: str
    bits: int
    sqnr_db: float | None  # None, like `clipped`, where the float model has no such weight
    clipped: float | None
    scales: tuple[float, ...]  # one, or one for each channel; of blocks, each channel's largest


class LayerComparison(_Finite):
    """A weighted layer with its activation function, or any other node whose output is quantized."""

    name: str  # of its first node, or of the model's input
    scope: str  # the PyTorch module or Keras layer; empty if unknown
    op: str
    tensor: str  # its output, in the quantized file
    float_tensor: str | None  # None if there is no counterpart: the reference is then the file without its quantizers
    rescaled: bool  # its channels have gains or shifts, which were undone for the figures
    similarity: Similarity
    own_db: float  # the SQNR if there were only the error that its own quantizers add
    inherited_db: float  # and if there were only the rest
    activation: ActivationQuantizer | None
    weights: WeightQuantizer | None
    input: str | None = None  # the quantized tensor that is its first input
    names: tuple[str, ...] = ()  # of its nodes and of all that they read and write, in either model


class Finding(_Finite):
    """One cause of error at the outputs. Decibels sum the noise over signal of each output and group of channels."""

    cause: Cause
    tensor: str | None  # in the quantized file; None for saturation
    float_tensor: str | None = None
    tied: tuple[str, ...] = ()  # other tensors with the same quantizer, which count with it
    layer: str | None = None
    share: float  # of the sum of all causes' errors, from 0 to 1
    alone_db: float  # with this cause and no other
    without_db: float | None = None  # in exact execution, with it and those listed above it removed
    text: str  # what is wrong
    remedy: str  # what to do with `paste`
    paste: str  # a rule, an option or an argument; may have several lines, or be empty


class Execution(_Finite):
    """The SQNR against float of a default ONNX Runtime session, and of Q and DQ run as written."""

    samples: int
    optimized_db: float | None  # None if the runtime cannot optimize the file
    exact_db: float
    between_db: float | None  # of the one against the other


class Measurement(_Finite):
    """The figures on one set of data."""

    samples: int  # for the outputs
    layer_samples: int
    outputs: tuple[OutputComparison, ...]
    score: float | None  # top-1 in percent, where the data has labels
    float_score: float | None
    layers: tuple[LayerComparison, ...]  # in the order in which they run

    @property
    def sqnr_db(self) -> float | None:
        """Of the worst float output."""
        return min((each.similarity.sqnr_db for each in self.outputs if each.similarity), default=None)


class Comparison(Measurement, Paged):
    """How a quantized model differs from its float source, and why."""

    kind: Literal["comparison"] = "comparison"
    target: str | None  # None for another tool's file
    session: str  # how the outputs were computed
    size_bytes: int
    float_size_bytes: int
    validation: Measurement | None = None
    execution: Execution | None = None
    findings: tuple[Finding, ...] = ()  # the worst first
    finding_samples: int = 0
    run: Run | None = None  # from `job.runs.run_of`

    def gain(self, index: int) -> str:
        """What removing the findings up to that one wins. As a difference, since they are measured on few samples."""
        run, left = self.execution, self.findings[index].without_db
        if run is None or left is None:
            return ""
        saturates = any(each.cause == "saturation" for each in self.findings[: index + 1])
        gain = left - (run.optimized_db if saturates and run.optimized_db is not None else run.exact_db)
        effect = "no error is left" if left >= _EXACT_DB else f"the model gains {gain:.1f} dB"
        return f"Without it{' and those before' * bool(index)}, {effect if gain > 0.05 else 'nothing is gained yet'}."

    def __str__(self) -> str:
        parts = [labelled(_heading(self), _LABELS), _outputs(self), _layers(self), *_findings(self)]
        return "\n\n".join(filter(None, [*parts, labelled(self._remarks(), _LABELS)]))

    def __repr__(self) -> str:
        return str(self)


def _sets(found: Comparison) -> list[tuple[str, Measurement]]:
    return [("", found)] if found.validation is None else [("calibration", found), ("validation", found.validation)]


def _heading(found: Comparison) -> Iterator[tuple[str, str]]:
    yield from found._verdict()
    counts = " and ".join(f"{each.samples} {name}".strip() for name, each in _sets(found))
    yield "Compared", f"{found.session} against float on {counts} samples"
    yield "Size", f"{size(found.float_size_bytes)} → {size(found.size_bytes)}"
    for name, each in _sets(found):
        if each.score is not None and each.float_score is not None:
            yield "Top-1", f"{each.float_score:.4g} → {each.score:.4g}" + (f" on {name} data" if name else "")
    if (run := found.execution) is not None and run.optimized_db is not None:
        yield (
            "Execution",
            f"an optimized session has {run.optimized_db - run.exact_db:+.1f} dB against exact Q/DQ arithmetic",
        )


def _cell(number: float | None, style: str = ".1f") -> str:
    return "" if number is None else "-" if style == ".1f" and number >= 150 else format(number, style)


def _outputs(found: Comparison) -> str:
    custom = list(dict.fromkeys(key for each in found.outputs if each.similarity for key in each.similarity.custom))
    rows = []
    for index in range(len(found.outputs)):
        for name, each in _sets(found):
            output = each.outputs[index]
            figures = {} if output.similarity is None else vars(output.similarity)
            worst = output.worst_channels_db if output.worst_channels_db != figures.get("sqnr_db") else None
            row = [output.name, name, _cell(figures.get("sqnr_db")), _cell(worst), _cell(figures.get("cosine"), ".5f")]
            row += [_cell(figures.get(key), ".3g") for key in ("mse", "mae", "kl")]
            row += [_cell(figures.get("custom", {}).get(key), ".4g") for key in custom]
            rows.append([*row, _cell(output.agreement)])
    heads = ["Output", "Data", "SQNR dB", "Worst channels", "Cosine", "MSE", "MAE", "KL", *custom, "Agreement"]
    return filled_table(heads, rows, 2)


def _layers(found: Comparison) -> str:
    worst = [(layer.own_db, layer.similarity.sqnr_db) for layer in found.layers]
    shown = sorted(sorted(range(len(worst)), key=worst.__getitem__)[:_MOST_LAYERS])
    other = {} if found.validation is None else {layer.tensor: layer for layer in found.validation.layers}
    rows = []
    for layer in (found.layers[index] for index in shown):
        twin = other.get(layer.tensor)
        row = [layer.name, layer.scope * (layer.scope != layer.name), layer.op]
        row += [str(each.bits) if each else "" for each in (layer.weights, layer.activation)]
        row += [_cell(each) for each in (layer.similarity.sqnr_db, layer.own_db, layer.inherited_db)]
        rows.append([*row, _clipped(layer), *((_cell(twin.similarity.sqnr_db), _clipped(twin)) if twin else ("", ""))])
    heads = ["Layer", "Scope", "Op", "W", "A", "SQNR dB", "Own", "Inherited", "Clipped", "Validation dB", "Clipped"]
    rest = f"\nThe {len(shown)} of {len(found.layers)} layers that add the most error; --json and --report have all."
    return filled_table(heads, rows, 3) + (rest if len(shown) < len(found.layers) else "")


def _clipped(layer: LayerComparison) -> str:
    return f"{layer.activation.clipped:.2%}" if layer.activation else ""


def _findings(found: Comparison) -> Iterator[str]:
    for number, each in enumerate(found.findings, 1):
        figures = f"{each.share:.0%} of the error. {found.gain(number - 1)}".strip()
        lines = [each.text, figures, each.remedy, *(f"  {line}" for line in each.paste.split("\n") if line)]
        yield labelled(((f"Finding {number}", line) for line in lines), _LABELS)
