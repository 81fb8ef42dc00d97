"""How sure a difference is: over documents by the bootstrap, and over seeds by the challenge's test."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

RECORD_NATS, RECORD_P = 0.005, 0.01  # a record wins by this much per target, at this significance
CONFIDENCE = 0.95
_RESAMPLES = 2000


@dataclass(frozen=True)
class Difference:
    mbpb: float
    margin: float | None  # half the width of the interval; one document gives none

    def __str__(self) -> str:
        return f"{self.mbpb:+.2f}" + ("" if self.margin is None else f" ± {self.margin:.2f}")


def paired_differences(extra_nats: Sequence[np.ndarray], sizes: np.ndarray) -> list[Difference]:
    """For each array of one score's nats less another's, by document: the difference, with a symmetric interval."""
    columns = np.stack([sizes, *extra_nats])

    def mbpb(totals: np.ndarray) -> np.ndarray:
        return 1000 * totals[1:] / (math.log(2) * totals[0])

    count, estimates = len(sizes), mbpb(columns.sum(axis=1))
    if count < 2:
        return [Difference(float(estimate), None) for estimate in estimates]
    # All differences share each draw, which keeps a sweep on 50,000 documents to a second or two.
    random = np.random.default_rng(0)
    draws = (columns @ np.bincount(random.integers(count, size=count), minlength=count) for _ in range(_RESAMPLES))
    errors = [abs(mbpb(totals) - estimates) for totals in draws if totals[0]]  # a draw may be all empty documents
    margins = np.quantile(errors, CONFIDENCE, axis=0)
    return [Difference(float(estimate), float(margin)) for estimate, margin in zip(estimates, margins, strict=True)]


def record_p_value(losses: Sequence[float], baseline: Sequence[float]) -> float | None:
    """Welch's one-sided test that `losses` win by over RECORD_NATS. A baseline of one run is taken as exact."""
    if len(losses) < 2 or len(set(losses)) == len(set(baseline)) == 1:
        return None  # nothing tells how much seeds vary
    from scipy import stats  # takes a second, and most reports have no seeds

    target = float(np.mean(baseline)) - RECORD_NATS
    if len(baseline) == 1:
        return float(stats.ttest_1samp(losses, target, alternative="less").pvalue)
    ours = np.mean(losses), np.std(losses, ddof=1), len(losses)
    theirs = target, np.std(baseline, ddof=1), len(baseline)
    return float(stats.ttest_ind_from_stats(*ours, *theirs, equal_var=False, alternative="less").pvalue)
