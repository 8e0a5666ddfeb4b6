"""The one verdict on a result, for every command and the page: good, check it or poor, with why and what next."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from qcompiler.log import Kind
from qcompiler.measure.quality import Quality
from qcompiler.measure.tally import Interval, OutputQuality

Level = Literal["good", "check it", "poor"]
Way = Literal["floor", "training", "more training", "pruning"]  # by which the command's user can get a better model

GOOD_DB = 30.0  # noise this far under what varies changes only decisions that were ties
_LEVELS: tuple[Level, ...] = ("good", "check it", "poor")
# For each measure, the least that is good, and the least that is not poor.
_AGREEMENT, _OVERLAP, _COSINE, _SQNR, _VARIED = (95, 85), (90, 75), (0.99, 0.95), (20, 10), (10, 3)
_RISE, _NEXT_TOKENS = (3, 20), (90, 65)  # text has many near ties, so fewer choices agree than a classifier's
_GONE_DB = 6.0  # decisions may survive it, but the scores behind them are of no use


@dataclass(frozen=True)
class Verdict:
    level: Level
    reason: str
    step: str  # what to do next
    paste: str = ""  # the option that does it, if one does
    kind: Kind = "other"  # of the warning that it gives

    def __str__(self) -> str:
        return f"{self.reason} {self.step}"


def verdict_on(quality: Quality, doubts: Sequence[str] = (), way: Way = "floor", blame: str = "") -> Verdict:
    """By the worst output. `doubts` say why the figures may be too high, and `blame` names the worst tensors."""
    judged = [(*finding, output) for output in quality.outputs for finding in _findings(output)]
    rank, text, undecided, worst = max(judged, key=lambda each: (each[0], not each[2], -(each[3].sqnr_db or 0)))
    about = f"'{worst.name}' has {text}"
    if rank and not undecided:
        start = "The result is far" if _LEVELS[rank] == "poor" else "The result may be too far"
        reason = f"{start} from the {'original' if way == 'pruning' else 'float model'}: {about}. {blame}".rstrip()
        return Verdict(_LEVELS[rank], reason, *_step(worst, way))
    if rank:
        doubts = [f"{quality.samples} samples cannot tell a good result from a poor one: {about}.", *doubts]
    if doubts:
        step = "Run `qcompiler compare` on a few hundred other real samples."
        step = "Try it on your own prompts, or compile it with more text." if worst.kind == "tokens" else step
        return Verdict("check it", " ".join(doubts), step, kind="undecided")
    others = ", and no output is worse" * (len(quality.outputs) > 1)
    return Verdict(
        "good", f"The result is close to the model that was given: {about}{others}.", "Try it in its runtime."
    )


def verdict_without_data(made_up: Quality, blame: str) -> Verdict:
    """Made-up input shows that a model runs, and hardly how well: it decides nothing."""
    reason = "No data was given, so accuracy was not measured."
    if made_up.worst_db is not None:
        reason += f" On made-up input the worst output has {made_up.worst_db:.0f} dB, and real input will differ."
    step = "Give --data, which also rounds the weights better, or run `qcompiler compare` on real samples."
    return Verdict("check it", f"{reason} {blame}".rstrip(), step, kind="undecided")


def _findings(output: OutputQuality) -> Iterator[tuple[int, str, bool]]:
    """For each measure that suits the output: a rank in `_LEVELS`, the figure, and whether more samples could tell."""
    level, varied = output.worst_channels_db, output.varied_db
    is_faint = level is not None and min(level, level if varied is None else varied) >= GOOD_DB
    if output.rise is not None and output.agreement is not None:
        text, (low, high) = ", ".join(output.figures[:2]), output.rise_interval or (output.rise, output.rise)
        yield _ranked(-output.rise, (-high, -low), (-_RISE[0], -_RISE[1]), text)
        yield _ranked(output.agreement, output.interval, _NEXT_TOKENS, text)
        return
    if output.overlap is not None:
        yield _ranked(output.overlap, output.interval, _OVERLAP, output.headline, is_faint)
    elif output.cosine is not None:
        yield _ranked(output.cosine, None, _COSINE, output.headline)
    elif output.agreement is not None and output.kind != "values":
        yield _ranked(output.agreement, output.interval, _AGREEMENT, output.headline, is_faint)
    elif level is not None:
        own = _ranked(level, output.sqnr_interval, _SQNR, ", ".join(output.figures))
        if output.agreement is not None:  # it may be class scores: where the two readings differ, nothing is sure
            other = _ranked(output.agreement, output.interval, _AGREEMENT, "", is_faint)
            own = own if other[0] == own[0] or other[2] else (1, own[1], False)
        yield own
        if varied is not None and varied < _VARIED[0] and varied < level - 3:
            yield _ranked(
                varied, None, _VARIED, f"SQNR {level:.1f} dB, but {varied:.1f} dB in what varies between samples"
            )
        return
    if level is not None and level < _GONE_DB:
        yield 1 + (level < 0), ", ".join(output.figures), False


def _ranked(
    figure: float, interval: Interval | None, limits: tuple[float, float], text: str, is_faint: bool = False
) -> tuple[int, str, bool]:
    (good, poor), (low, high) = limits, interval or (figure, figure)
    if is_faint and high >= good:
        return 0, text, False
    if low < poor and high >= good:
        return 1, text, True
    return int(figure < good) + int(figure < poor), text, False


def _step(output: OutputQuality, way: Way) -> tuple[str, str, Kind]:
    if output.kind == "tokens":
        closer = "more text like yours, a smaller --block-size, more bits, or --activation-bits float"
        return f"Try it on your own prompts. To get closer, give {closer}.", "", "other"
    if way == "pruning":
        return "Keep more, or train it with `qcompiler finetune`, with the original as --teacher.", "", "untrained"
    if way == "more training":
        return "Train it for longer or on more data, or start from a larger model.", "", "short_training"
    if way == "training":
        return (
            "Train it with `qcompiler finetune`, with the float model as --teacher, or give it more bits.",
            "",
            "untrained",
        )
    if (level := output.worst_channels_db) is None:
        return "With labels in the data, a floor on top-1 repairs what the target allows.", "--max-drop 1", "far"
    offset = 0 if output.varied_db is None else max(level - output.varied_db, 0)  # counts as signal, and is none
    floor = 5 * math.ceil(max(GOOD_DB + offset * (offset > 10), level + 2.5) / 5)
    return f"A floor, --min-sqnr {floor}, repairs what the target allows.", f"--min-sqnr {floor}", "far"
