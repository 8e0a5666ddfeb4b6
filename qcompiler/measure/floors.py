"""Quality floors: whether they hold, and how to say where a result stands."""

from __future__ import annotations

from qcompiler.config import Config
from qcompiler.errors import ConfigError, DataError
from qcompiler.log import Log
from qcompiler.measure.quality import Quality


def shortfall(quality: Quality, config: Config) -> float:
    """How far the quality is from the furthest floor, in that floor's units; not above zero if all hold."""
    gaps = [0.0]
    if config.min_sqnr is not None:
        if quality.worst_db is None:
            raise ConfigError("--min-sqnr needs a float output, and the model has none. Use --max-drop.")
        gaps.append(config.min_sqnr - quality.worst_db)
    if config.max_drop is not None:
        if quality.drop is None:
            raise DataError(
                "--max-drop compares the labels with the classes of the first output, and they do not fit it. "
                "Give one class index a sample or, in Python, a metric."
            )
        gaps.append(quality.drop - config.max_drop - 1e-9)
    return max(gaps)


def standing(quality: Quality, config: Config) -> str:
    parts = []
    if config.min_sqnr is not None:
        parts.append(f"{quality.worst_db:.1f} dB (floor {config.min_sqnr:g})")
    if config.max_drop is not None:
        parts.append(f"a drop of {quality.drop:.3g} (at most {config.max_drop:g})")
    return " and ".join(parts)


def blame(log: Log) -> str:
    """A sentence that names the worst tensors, with a space after it; empty if there are none."""
    worst = [
        f"'{each.tensor}' at node '{each.node}' ("
        + (f"{each.sqnr_db:.0f} dB" if each.share is None else f"{each.share:.0%} of the error")
        + ")"
        for each in log.suspects[:3]
        if each.share is None or each.share >= 0.01
    ]
    return f"The worst {'tensors are' if len(worst) > 1 else 'tensor is'} {', '.join(worst)}. " if worst else ""


def is_poor(quality: Quality) -> bool:
    """No one SQNR suits all models: where there are predictions, they decide, unless the signal is all but gone."""
    for output in quality.outputs:
        decibels = output.worst_channels_db
        if output.agreement is not None and output.agreement < 90:
            return decibels is None or decibels < 30
        if decibels is not None and decibels < (20 if output.agreement is None else 10):
            return True
    return False
