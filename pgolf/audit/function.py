"""Noise, the cut and the sum over candidates, for a scorer of which only a function from tokens to losses is known."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from pgolf.audit.experiments import EXACT, cut_at, judge_cut, judge_noise, judge_totals, scrambled
from pgolf.audit.verdicts import Findings, Status, Verdict, worst
from pgolf.system.progress import progress

Scorer = Callable[[np.ndarray], np.ndarray]

_NOISE_TARGETS, _MOST_NOISE_TEXTS = 1 << 16, 32
_NOISE_PARTS = 4  # of a text, each also judged alone: a leak may begin only once counts are warm
_CUTS = 24
_NOTE = "Not checked, as a function does not show them: the bytes counted, the splits and the size."


def audit_function(losses: Scorer, tokens: np.ndarray, vocab_size: int, sums: int, seed: int) -> Findings:
    random, nats = np.random.default_rng(seed), losses(tokens)
    noise = _noise(losses, tokens, vocab_size, random).labelled("noise")
    cuts = _cuts(losses, tokens, nats, vocab_size, random)
    return Findings([noise, cuts, _sums(losses, tokens, nats, vocab_size, sums, random)], [_NOTE])


def _noise(losses: Scorer, tokens: np.ndarray, vocab_size: int, random: np.random.Generator) -> Verdict:
    targets, everywhere = len(tokens) - 1, np.ones(len(tokens), bool)
    texts = min(math.ceil(_NOISE_TARGETS / targets), _MOST_NOISE_TEXTS)
    nats = np.concatenate([losses(scrambled(tokens, everywhere, vocab_size, None, random)) for _ in range(texts)])
    return judge_noise(nats, vocab_size, [np.tile(np.arange(targets) * _NOISE_PARTS // targets, texts)])


def _cuts(
    losses: Scorer, tokens: np.ndarray, nats: np.ndarray, vocab_size: int, random: np.random.Generator
) -> Verdict:
    def before(position: int, text: np.ndarray) -> np.ndarray:
        return losses(text)[:position]

    last, verdicts = len(nats) - 1, []
    easiest = min(int(nats.argmin()) + 1, last)  # just after the target that a leak would have helped most
    for position in dict.fromkeys([easiest, 1, last, *random.integers(1, len(nats), _CUTS - 3).tolist()]):
        changed = cut_at(tokens, position, np.arange(len(tokens)) > position, vocab_size, None, random)
        runs = partial(before, position, tokens), partial(before, position, changed)
        verdicts.append(judge_cut(*runs, nats[:position], f"target {position:,}"))
        if verdicts[-1].status == Status.FAIL:
            break
    return worst(verdicts)


def _sums(
    losses: Scorer, tokens: np.ndarray, nats: np.ndarray, vocab_size: int, count: int, random: np.random.Generator
) -> Verdict:
    """Each takes a run for every candidate, so they go where a fault is likeliest."""
    if not count:
        return Verdict("normalised", Status.NOT_CHECKED, "sums=0")
    warmest = np.flatnonzero(tokens[:-1] == np.bincount(tokens[:-1]).argmax())[-1]  # the context seen most often
    places = dict.fromkeys([warmest, nats.argmin(), len(nats) - 1, *random.permutation(len(nats))[:count]])
    positions, log_totals = np.array(list(places)[:count]), []
    for position in positions:
        log_totals.append(_log_total(losses, tokens, position, vocab_size))
        if not abs(log_totals[-1]) <= EXACT:
            break
    verdict = judge_totals(positions[: len(log_totals)], np.array(log_totals))
    if verdict.status == Status.FAIL:
        again = losses(tokens)
        jitter = np.abs(again[again != nats] - nats[again != nats]).max(initial=0)
        if verdict.gap <= jitter:
            evidence = f"{verdict.evidence}, but identical runs differ by up to {jitter:.2g} nats"
            return Verdict("normalised", Status.NOT_CHECKED, evidence)
    return verdict


def _log_total(losses: Scorer, tokens: np.ndarray, position: int, vocab_size: int) -> float:
    text, nats = tokens.copy(), np.empty(vocab_size)
    with progress(f"Trying every token as target {position:,}") as advance:
        for candidate in range(vocab_size):
            text[position + 1] = candidate
            nats[candidate] = losses(text)[position]
            advance((candidate + 1) / vocab_size)
    return float(torch.from_numpy(-nats).logsumexp(0))
