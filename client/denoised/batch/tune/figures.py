"""Each setting's speed and quality, with 95% intervals, and the choice among the settings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Literal, NamedTuple

from denoised.batch.tune.examples import Example, Match
from denoised.batch.tune.trials import Setting, Trial

_Z = 1.96
_STUDENTS_T = {2: 12.706, 3: 4.303, 4: 3.182, 5: 2.776}  # by the number of rounds

Measure = Literal["accuracy", "agreement"]


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Figures:
    setting: Setting
    is_current: bool
    tokens_per_s: Estimate
    tokens_per_pass: Estimate
    agreement: Estimate  # the mean share of a row's tokens that the exact output has too
    accuracy: Estimate | None
    loss: Estimate  # of the measure of quality, against the exact setting


def rate(amounts: Sequence[float], costs: Sequence[float]) -> Estimate:
    """The ratio of two totals, with an interval from how much the rounds differ."""
    count, cost = len(costs), sum(costs) or 1  # forced text takes no pass
    value = sum(amounts) / cost
    squares = sum((a - value * c) ** 2 for a, c in zip(amounts, costs, strict=True))
    margin = _STUDENTS_T[count] * math.sqrt(squares * count / (count - 1)) / cost
    return Estimate(value, max(0, value - margin), value + margin)


def share(scores: Sequence[float]) -> Estimate:
    """The mean, with Wilson's interval. That errs on the wide side for scores between 0 and 1."""
    count, value = len(scores), sum(scores) / len(scores)
    centre = (value * count + _Z**2 / 2) / (count + _Z**2)
    margin = _Z * math.sqrt(value * (1 - value) * count + _Z**2 / 4) / (count + _Z**2)
    return Estimate(value, max(0, centre - margin), min(1, centre + margin))


def paired_loss(exact: Sequence[bool], own: Sequence[bool]) -> Estimate:
    """The fall in accuracy on the same rows, with Bonett and Price's interval."""
    pairs = list(zip(exact, own, strict=True))
    lost, gained, count = pairs.count((True, False)), pairs.count((False, True)), len(pairs) + 2
    centre = (lost - gained) / count
    margin = _Z * math.sqrt(((lost + gained + 2) / count - centre**2) / count)
    return Estimate((lost - gained) / len(pairs), max(-1, centre - margin), min(1, centre + margin))


def overlap(exact: list[int], own: list[int]) -> float:
    """The share of two outputs' tokens that match in order, so that a shift costs little."""
    return 1.0 if exact == own else SequenceMatcher(None, exact, own, autojunk=False).ratio()


def compare(
    trials: list[Trial], examples: list[Example], match: Match
) -> tuple[Measure, list[Figures]]:
    """The first trial is the exact one. With no right answer from it, there is none to lose."""
    exact = trials[0].outputs

    def marks(trial: Trial) -> list[bool]:
        outputs = trial.outputs
        return [e.is_right(outputs[at].text, match) for at, e in enumerate(examples) if e.expected]

    exact_marks, found = marks(trials[0]), []
    measure: Measure = "accuracy" if any(exact_marks) else "agreement"
    for trial in trials:
        own_marks, outputs = marks(trial), trial.outputs.items()
        agreement = share([overlap(exact[at].token_ids, own.token_ids) for at, own in outputs])
        loss = Estimate(1 - agreement.value, 1 - agreement.high, 1 - agreement.low)
        if trial is trials[0]:
            agreement, loss = Estimate(1, 1, 1), Estimate(0, 0, 0)
        elif measure == "accuracy":
            loss = paired_loss(exact_marks, own_marks)
        accuracy = share(own_marks) if own_marks else None
        found.append(
            Figures(trial.setting, trial.is_current, *_speeds(trial), agreement, accuracy, loss)
        )
    return measure, found


def _speeds(trial: Trial) -> tuple[Estimate, Estimate]:
    tokens = [sum(len(each.token_ids) for each in part.outputs.values()) for part in trial.rounds]
    passes = [sum(each.passes for each in part.outputs.values()) for part in trial.rounds]
    return rate(tokens, [part.seconds for part in trial.rounds]), rate(tokens, passes)


def fastest_within(figures: list[Figures], max_loss: float) -> Figures:
    allowed = [each for each in figures if each.loss.value <= max_loss + 1e-12]
    return max(allowed, key=lambda each: each.tokens_per_s.value)
