"""Quality floors: whether they hold, and how to say where a result stands."""

from __future__ import annotations

from qcompiler.config import Config
from qcompiler.errors import ConfigError, DataError
from qcompiler.log import Log
from qcompiler.measure.quality import Quality

_MOST_MARGIN_DB = 1.0


def shortfall(quality: Quality, config: Config, margin: float = 0) -> float:
    """How far the quality is from the furthest floor, in that floor's units; not above zero if all hold.

    The floors are first raised by a `margin`, in units of what chance moves a figure by: what is chosen to just meet
    one on some samples misses it on others half the time.
    """
    gaps = [0.0]
    if config.min_sqnr is not None:
        if quality.worst_db is None:
            raise ConfigError("--min-sqnr needs a float output, and the model has none. Use --max-drop.")
        gaps.append(config.min_sqnr - quality.worst_db + margin * min(sqnr_reach(quality) / 2, _MOST_MARGIN_DB))
    if config.max_drop is not None:
        if quality.label_fault:
            raise DataError(f"--max-drop needs labels that are right. {quality.label_fault}")
        if quality.drop is None:
            raise DataError(
                "--max-drop compares the labels with the classes of the first output, and they do not fit it. "
                "Give one class index a sample or, in Python, a metric."
            )
        gaps.append(quality.drop - config.max_drop - 1e-9 + min(margin, 0) * quality.drop_reach / 2)
    return max(gaps)


def standing(quality: Quality, config: Config) -> str:
    parts = []
    if config.min_sqnr is not None:
        parts.append(f"{quality.worst_db:.1f} dB (floor {config.min_sqnr:g})")
    if config.max_drop is not None:
        parts.append(f"a drop of {quality.drop:.3g} (at most {config.max_drop:g})")
    return " and ".join(parts)


def holding(quality: Quality, config: Config) -> str:
    """Of a floor that holds: by how much, and what the samples leave open."""
    worst, drop, open_ = (quality.worst_db or 0) - sqnr_reach(quality), (quality.drop or 0) + quality.drop_reach, []
    if config.min_sqnr is not None and worst < config.min_sqnr:
        open_.append(f"{worst:.1f} dB")
    if config.max_drop is not None and quality.drop_reach and drop > config.max_drop:
        open_.append(f"a drop of {drop:.2g}")
    caveat = f" Its {quality.samples} samples cannot rule out {' or '.join(open_)} on other data." if open_ else ""
    return f"The quality floor holds, with {standing(quality, config)}.{caveat}"


def sqnr_reach(quality: Quality) -> float:
    worst = (each for each in quality.outputs if each.worst_channels_db == quality.worst_db)
    return max(((each.sqnr_interval[1] - each.sqnr_interval[0]) / 2 for each in worst if each.sqnr_interval), default=0)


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
