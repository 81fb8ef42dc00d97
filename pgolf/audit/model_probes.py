"""Noise and the cut, for `eval` and `ttt`."""

from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np

from pgolf.audit.experiments import judge_cut
from pgolf.audit.order import Order
from pgolf.audit.scorers import Seeded, ToCut, Watched
from pgolf.audit.subject import Subject
from pgolf.audit.verdicts import Status, Verdict, worst
from pgolf.scoring.contexts import Windows
from pgolf.system.progress import progress

_EARLY_CHUNKS = 3  # each has a cut of its own, which is soon reached


class _OtherPlan(Exception):
    """The plan changed with the text, so the two passes cannot be compared."""


@dataclass(frozen=True)
class Pass:
    """A text that has been scored, with what is needed to cut it."""

    subject: Subject
    order: Order
    nats: np.ndarray

    @classmethod
    def over(cls, subject: Subject) -> "Pass":
        with subject.afresh() as fresh:
            scorer = Seeded(fresh)
            return cls(subject, Order(subject, scorer.chunks), scorer.run().numpy())

    def cut(self, position: int, origin: int = 0, snapshot: dict[str, Any] | None = None) -> Verdict:
        """From the start, or from a snapshot before the chunk `origin`. The old target's own loss must stay too."""
        order, chunk = self.order, self.order.chunk_of(position)
        compared = np.flatnonzero(order.up_to(position) & order.within(origin, chunk + 1))
        place = f"target {position:,} (chunk {chunk + 1:,} of {len(order.chunks):,})"
        return self._compare(position, order.unseen(position), compared, place, snapshot)

    def learns_from_later_text(self) -> bool:
        """Whether a loss depends on text that follows it but was scored before it, whatever the learner declares."""
        overtaken = self.order.overtaken()
        if not len(overtaken):
            return False
        position = int(overtaken[self.order.scored[overtaken].argmax()])
        compared = np.flatnonzero(self.order.scored == self.order.scored[position])
        last = int(compared[-1])
        if self.subject.text.tokens[last + 1] == self.subject.bos and len(compared) > 1:
            last, compared = last - 1, compared[:-1]
        later = np.arange(self.subject.targets + 1) > last
        return self._compare(last, later, compared, "", None).status != Status.PASS

    def _compare(
        self, position: int, later: np.ndarray, compared: np.ndarray, place: str, snapshot: dict[str, Any] | None
    ) -> Verdict:
        def losses(subject: Subject) -> np.ndarray:
            with subject.afresh() as fresh:
                scorer = ToCut(fresh, position, int(self.subject.text.tokens[position + 1]))
                if scorer.chunks != self.order.chunks:
                    raise _OtherPlan
                if snapshot:
                    scorer.load_state_dict(snapshot)
                return scorer.losses(compared, self.order.chunk_of(position))

        original, changed = partial(losses, self.subject), partial(losses, self.subject.cut(position, later))
        try:
            before = original() if snapshot else self.nats[compared]  # a snapshot may not hold all that was learned
            return judge_cut(original, changed, before, place, self.subject.rounding)
        except _OtherPlan:
            return Verdict("causal", Status.NOT_CHECKED, "the order of scoring depends on the tokens")


@dataclass(frozen=True)
class RealPass(Pass):
    hint_nats: np.ndarray
    one_pass: Verdict
    normalised: Verdict
    declared_strict: bool
    origins: dict[int, int]  # for the far cuts, the chunk that each goes on from
    snapshots: dict[int, dict[str, Any]]

    @classmethod
    def over(cls, subject: Subject) -> "RealPass":
        with subject.afresh() as fresh:
            scorer = Watched(fresh)
            strict, nats = scorer.strictly_ordered, scorer.run().numpy()
            seen = scorer.hint_nats().numpy(), scorer.one_pass(), scorer.normalised()
            return cls(subject, scorer.order, nats, *seen, strict, scorer.origins, scorer.snapshots)


def noise(subject: Subject) -> Verdict:
    scored = Pass.over(subject.noise())
    return scored.subject.judge_noise(scored.nats, scored.order.read_early.astype(np.int64))


def cuts(real: RealPass) -> tuple[list[Verdict], bool]:
    """The verdicts on causal and score first, and whether the order is strict."""
    subject, excerpt = real.subject, real.subject.excerpt()
    start = real if excerpt is subject else Pass.over(excerpt)
    experiments = [partial(start.cut, position) for position in _places(start)]
    experiments += [partial(real.cut, at, origin, real.snapshots.get(origin)) for at, origin in real.origins.items()]
    verdicts: list[Verdict] = []
    with progress("Cutting") as advance:
        for experiment in experiments:
            verdicts.append(experiment())
            advance(len(verdicts) / len(experiments))
            if verdicts[-1].status == Status.FAIL:
                break
    verdicts = verdicts or [Verdict("causal", Status.NOT_CHECKED, "the text is too short")]
    score_first = verdicts[0]._replace(rule="score first")
    if not subject.ttt:
        score_first = Verdict("score first", Status.NOT_CHECKED, "there is no TTT, so nothing is trained")
    strict = real.declared_strict and not (subject.ttt and start.learns_from_later_text())
    return [worst(verdicts), score_first], strict


def _places(scored: Pass) -> list[int]:
    """One in each early chunk, the target that gains most over plain scoring, and one anywhere."""
    order, random, count = scored.order, scored.subject.random, len(scored.order.chunks)

    def drawn(first: int, end: int) -> list[int]:
        candidates = np.flatnonzero(order.can_cut & order.within(first, end))
        return [int(random.choice(candidates))] if len(candidates) else []

    early = [position for chunk in range(_EARLY_CHUNKS) for position in drawn(chunk, chunk + 1)]
    plain = _plainer(scored.subject)
    helped = order.best(np.nan_to_num(Pass.over(plain).nats - scored.nats)) if plain else []
    return early + helped + drawn(0, count)


def _plainer(subject: Subject) -> Subject | None:
    """Without its TTT, or else in disjoint windows."""
    if subject.ttt:
        return replace(subject, ttt=None)
    windows = Windows(**{field.name: getattr(subject.context, field.name) for field in fields(Windows)})
    return None if windows == subject.context else replace(subject, context=windows)
