"""Noise, the cut and the sum over candidates, for `blend`, which always walks the text in its own order.

A blend sees the model's loss for the target and for one hint, so any distribution that has those can stand in for it.
"""

import copy
import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from pgolf.audit.experiments import EXACT, judge_cut, judge_totals
from pgolf.audit.scorers import RECOUNTED
from pgolf.audit.subject import Subject
from pgolf.audit.verdicts import Status, Verdict, worst
from pgolf.scoring.blends import Batch, Blender

_UPDATES = 8  # that a blend should have made by the end of the text
_SUMS, _CUTS = 48, 4


def variants(subject: Subject) -> dict[str, Subject]:
    """By name. A short text leaves a blend cold and its faults unseen, unless its batches are made smaller."""
    if not subject.blend:
        return {}
    found, excerpt = {"blend": subject}, subject.excerpt()
    batch = max(1, excerpt.targets // _UPDATES)
    if subject.blend.batch_after(0) > batch:
        found[f"blend, warmed by batch={batch}"] = replace(excerpt, blend=replace(subject.blend, batch=batch))
    elif excerpt is not subject:
        found["blend, on the excerpt"] = excerpt
    return found


def noise(subject: Subject) -> Verdict:
    """Over a uniform model, whose own luck does not hide a small gain."""
    noisy = subject.noise()
    uniform = np.full(noisy.targets, math.log(subject.vocab_size))
    with noisy.afresh() as fresh:
        return noisy.judge_noise(_blender(fresh, uniform, uniform).run().cpu().numpy())


@dataclass(frozen=True)
class BlendProbes:
    subject: Subject
    nats: np.ndarray  # the model's, of targets and of hints
    hint_nats: np.ndarray

    def run(self) -> tuple[np.ndarray, Verdict]:
        """The blended losses, and the verdict on the distributions at places from the first target to the last."""
        targets, log_totals, doubts = self.subject.targets, {}, 0
        positions = {0, targets - 1, *self.subject.random.integers(targets, size=_SUMS - 2).tolist()}
        with self.subject.afresh() as fresh:
            blender = _blender(fresh, self.nats, self.hint_nats)
            for position in sorted(positions):
                place = _Place(blender, position, fresh.vocab_size)
                if (log_total := place.quick_log_total()) is not None:
                    log_totals[position] = log_total
                elif (doubts := doubts + 1) in RECOUNTED or position == targets - 1:
                    log_totals[position] = place.log_total()
                    if not abs(log_totals[position]) <= EXACT:
                        break
            blended = blender.run().cpu().numpy()
        return blended, judge_totals(np.array(list(log_totals)), np.array(list(log_totals.values())))

    def cuts(self, blended: np.ndarray) -> Verdict:
        """At the target that the blend helps most. In an excerpt or a short text, at random ones too."""
        subject = self.subject
        can_cut = subject.text.tokens[1:] != subject.bos
        if not can_cut.any():
            return Verdict("causal", Status.NOT_CHECKED, "the text is too short")
        positions = [int(np.where(can_cut, self.nats[: len(blended)] - blended, -np.inf).argmax())]
        if subject.excerpt() is subject:
            positions += subject.random.choice(np.flatnonzero(can_cut), _CUTS).tolist()
        verdicts = []
        for position in positions:
            changed = subject.cut(position, np.arange(subject.targets + 1) > position)
            runs = partial(self._up_to, subject, position), partial(self._up_to, changed, position)
            verdicts.append(judge_cut(*runs, blended[: position + 1], f"target {position:,}"))
            if verdicts[-1].status == Status.FAIL:
                break
        return worst(verdicts)

    def _up_to(self, subject: Subject, position: int) -> np.ndarray:
        """The losses before `position`, and there that of the real target, whichever this text has in its place."""
        nats, hint_nats = self.nats[: subject.targets].copy(), self.hint_nats[: subject.targets].copy()
        if subject is not self.subject:  # the model's losses tell of the later text too
            nats[position:] = math.log(subject.vocab_size)
            hint_nats[position + 1 :] = math.log(subject.vocab_size)
        with subject.afresh() as fresh:
            blender = _blender(fresh, nats, hint_nats)
            place = _Place(blender, position, subject.vocab_size)
            own = place.loss(int(self.subject.text.tokens[position + 1]), float(self.nats[position]))
            blender.step()
            return np.append(blender.nats[:position].cpu().numpy(), float(own))


def _blender(subject: Subject, nats: np.ndarray, hint_nats: np.ndarray) -> Blender:
    assert subject.blend
    tokens = subject.tokens
    of_targets, of_hints = (torch.tensor(each[: subject.targets], device=tokens.device) for each in (nats, hint_nats))
    return Blender(subject.blend, tokens, of_targets, of_hints, subject.vocab_size)


class _Place:
    """Takes a blender to the batch that holds `position`, and asks what other targets there would have cost."""

    def __init__(self, blender: Blender, position: int, vocab_size: int) -> None:
        while blender.done + len(blender.upcoming().nats) <= position:
            blender.step()
        self.blend, self.memory, self.vocab_size = blender.blend, copy.deepcopy(blender.memory), vocab_size
        self.batch, self.index = blender.upcoming(), position - blender.done

    def loss(self, token: int, nats: float | Tensor) -> Tensor:
        batch = Batch._make(None if column is None else column.clone() for column in self.batch)
        batch.targets[self.index], batch.nats[self.index] = token, nats
        batch.inputs[self.index + 1 : self.index + 2] = token
        return self.blend.score(self.memory, batch)[self.index]

    def log_total(self) -> float:
        """The batch is scored once for each token as the target."""
        losses = torch.stack([self.loss(token, nats) for token, nats in enumerate(self._model_row())])
        return float((-losses).logsumexp(0))

    def quick_log_total(self) -> float | None:
        """From batches whose rows are the candidates, if that gives a total of 1 and the real target's true loss."""
        row, target = self._model_row(), int(self.batch.targets[self.index])
        parts = []
        for tokens in torch.arange(self.vocab_size, device=row.device).split(self.blend.batch):
            copies = torch.full_like(tokens, self.index)
            batch = Batch._make(None if column is None else column[copies] for column in self.batch)
            parts.append(self.blend.score(self.memory, batch._replace(targets=tokens, nats=row[tokens])))
        losses = torch.cat(parts)
        log_total, mismatch = float((-losses).logsumexp(0)), float(losses[target] - self.loss(target, row[target]))
        return log_total if abs(log_total) <= EXACT and abs(mismatch) <= EXACT else None

    def _model_row(self) -> Tensor:
        """A loss for every token: the model's for the target and the hint, and the rest shared out by Zipf's law."""
        batch, index = self.batch, self.index
        known = torch.zeros(self.vocab_size, dtype=torch.float64, device=batch.nats.device)
        known[batch.targets[index]] = (-batch.nats[index]).exp()
        if batch.hints is not None and batch.hint_nats is not None and batch.hints[index] >= 0:
            known[batch.hints[index]] = (-batch.hint_nats[index]).exp()
        shares = (known == 0) / torch.arange(1, self.vocab_size + 1, dtype=torch.float64, device=known.device)
        row = known + shares / shares.sum() * (1 - known.sum()).clamp(min=1e-12)
        return -(row / row.sum()).log()
