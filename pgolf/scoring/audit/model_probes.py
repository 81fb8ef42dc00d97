"""Causal and normalised, for `eval` and `ttt`: change a target and all after it, and nothing earlier may move."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from pgolf.progress import log
from pgolf.scoring.audit.replay import Recording, Replayed, Subject, replay
from pgolf.scoring.audit.verdicts import Status, Verdict

EXACT = 1e-4  # nats, or the logarithm of a total probability: what float32 cannot tell apart
_BFLOAT16 = 0.25  # nats: two steps of a bfloat16 logit between 16 and 32
_ON_AVERAGE = 1 / 8  # of that: one step of a logit between 4 and 8
_NOISE_FACTOR = 4  # a change counts if it is this many times that between two identical runs
_MOST_NOISE = 0.05  # nats: beyond it, finding nothing means nothing

Measure = Callable[[Tensor], Tensor]


class ModelProbes:
    """`interest` is, for each target, how much a probe there is wanted."""

    def __init__(self, subject: Subject, recording: Recording, interest: np.ndarray) -> None:
        self.subject, self.recording, self.interest = subject, recording, interest
        self.rounding = _BFLOAT16 if subject.runtime.dtype == torch.bfloat16 else 0
        self.rows: dict[int, Tensor] = {}  # the model's loss for every token, at each position probed
        self.resumes = self._resumes(forgetting=False)
        if not self.resumes:
            log.info("The learner's state_dict does not restore it, so every probe scores from the beginning")

    @property
    def remembers(self) -> bool:
        """Whether late losses depend on what was learned before, whatever the learner declares."""
        return not (self.resumes and self._resumes(forgetting=True))

    def probe(self, chunk: int) -> Iterator[Verdict]:
        """From the chunk's own snapshot, a leak shows at single targets. From the one before, so does an update that
        looks ahead; that moves many targets a little, as does a GPU's backward pass from one run to the next."""
        near, far = (chunk, max(0, chunk - 1)) if self.resumes else (0, 0)
        positions = self._choose(far, chunk)
        if not positions:
            return
        control = replay(self.subject, self.recording, near, chunk, positions)
        far_control = control if far == near else replay(self.subject, self.recording, far, chunk, positions)
        for position in positions:
            row = self.rows[position] = control.rows[position]
            likely, unlikely = self.subject.rivals(position, row)
            verdict, changed = self._causal(control, near, chunk, position, likely, torch.amax)
            yield verdict
            yield self._causal(far_control, far, chunk, position, unlikely, torch.mean)[0]
            yield self._normalised(chunk, position, {self._target(position): control, likely: changed})

    def _causal(
        self, control: Replayed, origin: int, chunk: int, position: int, token: int, measure: Measure
    ) -> tuple[Verdict, Replayed]:
        earlier = self._earlier(chunk, position)

        def gap(one: Replayed, other: Replayed) -> float:
            pairs = (one.losses[:earlier], other.losses[:earlier]), (one.rows[position], other.rows[position])
            return float(measure(torch.cat([_distance(*pair) for pair in pairs])))

        subject = self.subject.changed(self._unseen(origin, chunk, position), position, token)
        run = partial(replay, subject, self.recording, origin, chunk, [position])
        changed = run()
        moved = gap(control, changed)
        noise = float(measure(_distance(control.losses, self.recording.losses[chunk])[: earlier + 1]))
        if moved > EXACT + _NOISE_FACTOR * noise:  # noise can be absent from one pair of runs by chance
            noise = max(noise, gap(changed, run()))
        tolerance = EXACT + _NOISE_FACTOR * noise
        # A GPU's update may end in one of a few roundings, so both pairs of runs can agree, each with itself alone.
        status = Status.of_gap(moved, tolerance, self.rounding * (1 if measure is torch.amax else _ON_AVERAGE))
        evidence = (
            f"changing target {position:,} (chunk {chunk + 1:,} of {len(self.recording.plan):,}) and those after it "
            f"moved the losses up to it by {moved:.2g} nats {'at most' if measure is torch.amax else 'on average'} "
            f"(tolerance {tolerance:.2g})"
        )
        if status == Status.PASS and noise > _MOST_NOISE:
            status, evidence = Status.NOT_CHECKED, f"{evidence}, but identical runs differ by {noise:.2g}"
        return Verdict("causal", status, evidence, moved), changed

    def _normalised(self, chunk: int, position: int, replays: dict[int, Replayed]) -> Verdict:
        """The row comes from the head alone. It counts only if whole replays, each with its own target, agree."""
        row, index = self.rows[position], self._earlier(chunk, position)
        real = torch.stack([replayed.losses[index] for replayed in replays.values()]).double()
        place = f"at target {position:,} (chunk {chunk + 1:,} of {len(self.recording.plan):,})"
        if (disagreement := float(_distance(real, row[list(replays)]).max())) > EXACT:
            if (two := float((-real).exp().sum())) > math.exp(EXACT + self.rounding):
                return Verdict("normalised", Status.FAIL, f"{place}, two tokens alone have probability {two:.6f}", two)
            evidence = f"{place}, a token's loss moves by {disagreement:.2g} nats when it is the real target"
            return Verdict("normalised", Status.NOT_CHECKED, evidence, disagreement)
        return total_probability(row, place, self.rounding)

    def _resumes(self, forgetting: bool) -> bool:
        """Whether a late chunk, scored from its snapshot, gets the losses that it got in the whole run."""
        for chunk in filter(None, self.recording.probed[-2:]):
            run = partial(replay, self.subject, self.recording, chunk, chunk, [], forgetting)
            losses = run().losses
            drift = _distance(losses, self.recording.losses[chunk]).max()
            if drift > EXACT and drift > _NOISE_FACTOR * _distance(losses, run().losses).max():
                return False
        return True

    def _choose(self, origin: int, chunk: int) -> list[int]:
        """The target of most interest, and one that follows the commonest token, whose counts are the warmest."""
        tokens, free = self.subject.text.tokens, []
        read = np.zeros(len(tokens), bool)
        for index in range(origin, chunk + 1):
            for window in self.recording.plan[index]:
                if index == chunk:
                    free.append(window.first + np.flatnonzero(~read[window.first + 1 : window.end + 1]))
                read[window.start : window.end] = True
        positions = np.concatenate(free)
        positions = positions[tokens[positions + 1] != self.subject.bos]
        if not len(positions):
            return []
        common = positions[tokens[positions] == np.bincount(tokens[positions]).argmax()]
        return sorted({int(positions[self.interest[positions].argmax()]), int(common[len(common) // 2])})

    def _unseen(self, origin: int, chunk: int, position: int) -> np.ndarray:
        """The targets from `position` on in the declared order, less those that a lane has read as its context."""
        unseen = np.concatenate([[False], self.recording.turn >= self.recording.turn[position]])  # by token
        for window in chain(*self.recording.plan[origin : chunk + 1]):
            own = window.first <= position < window.end
            unseen[window.start : position + 1 if own else window.end] = False
            if own:
                break
        return unseen[1:]

    def _earlier(self, chunk: int, position: int) -> int:
        """How many of the chunk's targets are scored before this one."""
        return int(self.recording.turn[position] - self.recording.turn[self.recording.plan[chunk][0].first])

    def _target(self, position: int) -> int:
        return int(self.subject.text.tokens[position + 1])


def total_probability(row: Tensor, place: str, rounding: float = 0) -> Verdict:
    log_total = (-row).logsumexp(0)
    status = Status.of_gap(float(log_total.abs()), EXACT, rounding)
    evidence = f"{place}, the {len(row):,} tokens have total probability {log_total.exp():.6f}"
    return Verdict("normalised", status, evidence, abs(log_total.item()))


def _distance(one: Tensor, other: Tensor) -> Tensor:
    """A token that is ruled out in both has not moved."""
    return torch.where(one == other, 0, (one - other).abs()).double()
