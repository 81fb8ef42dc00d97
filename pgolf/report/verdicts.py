"""Whether arms are better or worse than their control, and how many seeds it would take to tell.

Each test takes its spread from the two arms alone. One pooled over a sweep would decide sooner, and would often be
wrong about an arm that is noisier than the rest.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from pgolf.report.uncertainty import CONFIDENCE, Difference

FALSE_CALLS = 0.04  # the promise is 5%, and scores are not exactly normal
MOST_SEEDS = 100
_POWER = 0.8  # the chance that the advised number of seeds tells


@dataclass(frozen=True)
class Evidence:
    """An arm's score less the control's, in bpb."""

    over: Literal["seeds", "documents"]
    difference: float
    samples: int
    error: float | None  # the standard error of the difference; one sample gives none

    @property
    def p_value(self) -> float:
        if self.error is None or not self.difference:
            return 1.0
        if not self.error:  # seeds that change nothing say nothing, whereas documents that all agree do
            return 1.0 if self.over == "seeds" else 0.0
        from scipy.special import stdtr  # SciPy is slow to import, and many reports need no test

        return 2 * float(stdtr(self.samples - 1, -abs(self.difference) / self.error))

    @property
    def interval(self) -> Difference:
        if self.error is None:
            return Difference(1000 * self.difference, None)
        return Difference(1000 * self.difference, 1000 * self.error * _t((1 + CONFIDENCE) / 2, self.samples))


@dataclass(frozen=True)
class Verdict:
    evidence: Evidence
    word: Literal["better", "worse", "not yet known"]
    seeds_needed: int | None  # for the arm and for the control; over MOST_SEEDS if those would not tell


def over_seeds(scores: Mapping[str, float], control: Mapping[str, float]) -> Evidence:
    """From bpb by seed. Neither test needs the two spreads to be equal."""
    ours, theirs = np.array([*scores.values()]), np.array([*control.values()])
    difference, count = float(ours.mean() - theirs.mean()), min(len(ours), len(theirs))
    if count < 2:
        return Evidence("seeds", difference, count, None)
    if scores.keys() == control.keys():  # Student's paired test: a seed may be lucky for both arms
        variance = np.var([scores[seed] - control[seed] for seed in scores], ddof=1) / count
    else:  # Welch's statistic with the smaller arm's degrees of freedom; his own estimate is too bold with few seeds
        variance = ours.var(ddof=1) / len(ours) + theirs.var(ddof=1) / len(theirs)
    return Evidence("seeds", difference, count, math.sqrt(variance))


def over_documents(extra_nats: np.ndarray, sizes: np.ndarray) -> Evidence:
    """From an arm's nats less the control's, by document. The error is the jackknife's."""
    extra_bits = extra_nats / math.log(2)
    count = round(sizes.sum() ** 2 / (sizes**2).sum())  # Kish's: documents of unequal length count as fewer
    difference = float(extra_bits.sum() / sizes.sum())
    if count < 2:
        return Evidence("documents", difference, count, None)
    without_each = (extra_bits.sum() - extra_bits) / (sizes.sum() - sizes)
    return Evidence("documents", difference, count, math.sqrt((len(sizes) - 1) * without_each.var()))


def judge(arms: Sequence[Evidence], deviation: float | None = None) -> list[Verdict]:
    """All of a control's rivals at once, by Benjamini and Hochberg's rule, so that more arms bring no more false calls.

    `deviation` is that between the seeds of one arm, where any arm had several. It serves those that had one.
    """
    p_values = [arm.p_value for arm in arms]
    passing = (rank for rank, p in enumerate(sorted(p_values), 1) if p <= FALSE_CALLS * rank / len(arms))
    called = max(passing, default=0)
    verdicts = []
    for arm, p_value in zip(arms, p_values, strict=True):
        if p_value <= FALSE_CALLS * called / len(arms):
            verdicts.append(Verdict(arm, "better" if arm.difference < 0 else "worse", None))
        else:
            level = FALSE_CALLS * (called + 1) / len(arms)
            verdicts.append(Verdict(arm, "not yet known", _seeds_needed(arm, deviation, level)))
    return verdicts


def _seeds_needed(arm: Evidence, deviation: float | None, level: float) -> int | None:
    """If the difference and the spread are as they were seen."""
    if arm.error is None:
        spread = math.sqrt(2) * deviation if deviation else None
    else:
        spread = arm.error * math.sqrt(arm.samples)
    if arm.over == "documents" or not spread:
        return None
    for count in range(arm.samples + 1, MOST_SEEDS + 1):
        if abs(arm.difference) * math.sqrt(count) / spread >= _t(1 - level / 2, count) + _t(_POWER, count):
            return count
    return MOST_SEEDS + 1


def _t(probability: float, samples: int) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(samples - 1, probability))
