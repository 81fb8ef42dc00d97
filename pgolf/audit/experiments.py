"""Noise, the cut and the sum over candidates. They are judged from losses alone, whatever scorer gave those."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from pgolf.audit.verdicts import Status, Verdict

EXACT = 1e-4  # nats, or the logarithm of a total probability: what float32 cannot tell apart
FALSE_ALARMS = 1e-6  # the most that an honest scorer risks in one test on noise
_SLACK = 1e-3  # the share by which rounding may lift every probability
_STAKES = 0.5 ** np.arange(1, 15)
_REPEATS = 2  # of each side of a cut, at most
_JITTER_FACTOR = 4  # a move counts if it is this many times that between identical runs
_MOST_JITTER = 0.05  # nats on average: beyond it, finding nothing means nothing
_ON_AVERAGE = 1 / 8  # of the most that rounding moves one loss

Losses = Callable[[], np.ndarray]  # scores afresh at each call


def scrambled(
    tokens: np.ndarray, where: np.ndarray, vocab_size: int, bos: int | None, random: np.random.Generator
) -> np.ndarray:
    """With a uniformly random token at each place of the mask `where`. No BOS is removed or added."""
    if bos is not None:
        where = where & (tokens != bos)
    choices = np.array([token for token in range(vocab_size) if token != bos], tokens.dtype)
    changed = tokens.copy()
    changed[where] = choices[random.integers(len(choices), size=where.sum(), dtype=np.int32)]
    return changed


def cut_at(
    tokens: np.ndarray, position: int, later: np.ndarray, vocab_size: int, bos: int | None, random: np.random.Generator
) -> np.ndarray:
    """With the mask `later` scrambled, and for certain another target at `position`."""
    changed = scrambled(tokens, later, vocab_size, bos, random)
    target = int(tokens[position + 1])
    changed[position + 1] = random.choice([token for token in range(vocab_size) if token not in (bos, target)])
    return changed


def judge_noise(nats: np.ndarray, choices: int, groupings: Iterable[np.ndarray] = ()) -> Verdict:
    """`nats` are of targets drawn uniformly from `choices` tokens. A grouping gives each a small whole number.

    Whatever an honest scorer has seen, `choices` times its probability of the next target has a mean of at most 1. So
    a gambler who stakes a fixed share of his wealth on each such payout cannot expect to gain, and by Markov's
    inequality he ends k times richer with a chance of at most 1/k. Averaging over stakes and groups keeps that bound,
    and finds a leak that is confined to one group. No independence is assumed, and no bound on the variance.
    """
    if not len(nats) or np.isnan(nats).any():
        return Verdict("causal", Status.NOT_CHECKED, "random tokens got no score")
    payouts = choices * np.exp(-nats.astype(np.float64).clip(min=-100))
    groupings = [np.zeros(len(nats), np.int64), *groupings]
    wealth = []
    for stake in _STAKES:
        growth = np.log1p(stake * (payouts / (1 + _SLACK) - 1))
        wealth += [np.bincount(groups, growth) for groups in groupings]
    log_wealth = np.concatenate(wealth)
    log_p = min(0.0, math.log(len(log_wealth)) - float(np.logaddexp.reduce(log_wealth)))
    evidence = (
        f"{len(nats):,} random targets got {payouts.mean():.3f} times the probability of chance "
        f"(p ≤ {max(math.exp(log_p), 1e-99):.2g}; it fails below {FALSE_ALARMS:g})"
    )
    return Verdict("causal", Status.of(log_p > math.log(FALSE_ALARMS)), evidence, -log_p)


def judge_cut(original: Losses, changed: Losses, before: np.ndarray, place: str, rounding: float = 0) -> Verdict:
    """Both give the losses up to a cut, and `original` has given `before`. `rounding` may move a loss by that much.

    Runs are repeated only if something moved, to learn how far identical ones differ. A GPU's update may end in one of
    a few roundings, so one repeat can agree by chance.
    """
    after = changed()
    moved, jitter = _moves(before, after), np.zeros(2)
    for run, first in _REPEATS * [(original, before), (changed, after)]:
        if (moved <= EXACT + _JITTER_FACTOR * jitter).all():
            break
        jitter = np.maximum(jitter, _moves(first, run()))
    tolerances = EXACT + _JITTER_FACTOR * jitter
    doubtful = tolerances + rounding * np.array([1, _ON_AVERAGE])
    status = max(map(Status.of_gap, moved, tolerances, doubtful))
    evidence = (
        f"replacing {place} and all after it moved the losses up to it by {moved[0]:.2g} nats at most and "
        f"{moved[1]:.2g} on average (tolerances {tolerances[0]:.2g} and {tolerances[1]:.2g})"
    )
    if status == Status.PASS and jitter[1] > _MOST_JITTER:
        status, evidence = Status.NOT_CHECKED, f"{evidence}, but identical runs differ by {jitter[1]:.2g}"
    return Verdict("causal", status, evidence, float(moved[0]))


def judge_totals(positions: np.ndarray, log_totals: np.ndarray, rounding: float = 0) -> Verdict:
    """At each of `positions`, the probabilities of all candidates for the target have been added up."""
    if not len(positions):
        return Verdict("normalised", Status.NOT_CHECKED, "the text is too short")
    worst = np.abs(log_totals).argmax()
    gap = abs(float(log_totals[worst]))
    evidence = (
        f"of {len(positions):,} whole distributions, the furthest from 1 is at target {positions[worst]:,}, "
        f"with total probability {np.exp(log_totals[worst]):.6f}"
    )
    return Verdict("normalised", Status.of_gap(gap, EXACT, rounding), evidence, gap)


def _moves(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The largest and the mean. A token that is ruled out in both has not moved."""
    distance = np.abs(np.subtract(one, other, out=np.zeros(len(one)), where=one != other))
    return np.array([distance.max(), distance.mean()])
