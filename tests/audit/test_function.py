"""`pgolf.audit_scorer`, on scorers that mix a fixed bigram model with counts of the text so far."""

import numpy as np
import pytest
import torch

import pgolf

WORDS, CHUNK = 24, 100
MODEL = torch.randn(WORDS, WORDS, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).softmax(1)


def text(seed):
    return torch.from_numpy(np.random.default_rng(seed).zipf(1.5, 801) % WORDS)


def mixture(tokens, count=lambda counts, at: counts.index_put_((at,), torch.ones(()), accumulate=True)):
    pairs, seen, parts = torch.zeros(WORDS**2), torch.zeros(WORDS), []
    for inputs, targets in zip(tokens[:-1].split(CHUNK), tokens[1:].split(CHUNK), strict=True):
        counted = (pairs[inputs * WORDS + targets].double() + 1) / (seen[inputs] + WORDS)
        parts.append(-(0.7 * MODEL[inputs, targets] + 0.3 * counted).log())
        count(pairs, inputs * WORDS + targets)
        count(seen, inputs)
    return torch.cat(parts)


def published_bigram(tokens):
    """`+=` on an index counts a repeated entry once, so pairs outgrow their context's count."""

    def count(counts, at):
        counts[at] += 1

    return mixture(tokens, count)


def look_ahead(tokens):
    """Every distribution sums to 1, but leans towards the token after its target."""
    after = torch.cat([tokens[2:], tokens[:1]])
    return -(0.99 * MODEL[tokens[:-1], tokens[1:]] + 0.01 * (tokens[1:] == after)).log()


def second_pass(tokens):
    """With the counts that a first pass has left."""
    return mixture(torch.cat([tokens[:-1], tokens]))[len(tokens) - 1 :]


def best_for_each_target(tokens):
    return mixture(tokens).minimum(-MODEL[tokens[:-1], tokens[1:]].log())


def best_pass(tokens):
    return min(mixture(tokens), second_pass(tokens), key=torch.sum)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("scorer", "rule"),
    [
        (published_bigram, "normalised"),
        (look_ahead, "causal"),
        (best_for_each_target, "normalised"),
        (best_pass, "causal"),
    ],
)
def test_a_fault_fails_its_rule(scorer, rule, seed):
    report = pgolf.audit_scorer(scorer, text(seed), WORDS, seed=seed)
    assert not report.passed
    assert rule in report.broken
    assert "FAIL" in str(report)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_an_honest_adaptive_mixture_passes(seed):
    report = pgolf.audit_scorer(mixture, text(seed), WORDS, seed=seed)
    assert report.passed, str(report)
    assert len(report.verdicts) == 3


@pytest.mark.parametrize("tokens", [[1, 0, 2, 1], np.array([1, 0, 2, 1], np.uint16), torch.tensor([1, 0, 2, 1]).int()])
def test_the_scorer_gets_tokens_of_the_kind_given_and_may_overwrite_them(tokens):
    def uniform(given):
        assert type(given) is type(tokens)
        assert getattr(given, "dtype", None) == getattr(tokens, "dtype", None)
        given[0] = 0
        return [np.log(3)] * 3

    assert pgolf.audit_scorer(uniform, tokens, 3).passed
    assert not pgolf.audit_scorer(uniform, tokens, 3, sums=0).passed
    assert tokens[0] == 1


def test_nan_never_passes():
    assert not pgolf.audit_scorer(lambda tokens: np.full(3, np.nan), [1, 0, 2, 1], 3).passed


@pytest.mark.parametrize(
    ("losses", "tokens", "message"),
    [
        (lambda tokens: mixture(tokens).mean(), text(0), "1 values for 800 targets"),
        (mixture, text(0)[None], "one sequence"),
        (mixture, text(0) + 1, "largest token, 24"),
    ],
)
def test_mistakes_are_named(losses, tokens, message):
    with pytest.raises(pgolf.UserError, match=message):
        pgolf.audit_scorer(losses, tokens, WORDS)
