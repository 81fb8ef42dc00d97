"""Causal and normalised, for `blend`, which always walks the text in its own order."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from pgolf.progress import progress
from pgolf.scoring.audit.model_probes import EXACT, total_probability
from pgolf.scoring.audit.replay import Subject
from pgolf.scoring.audit.verdicts import Status, Verdict, worst
from pgolf.scoring.blends import Batch, Blend, Blender

_UPDATES = 8  # that a blend should have made by the end of the text


@dataclass(frozen=True)
class BlendProbes:
    subject: Subject
    blend: Blend
    nats: Tensor  # the model's, of targets and of hints
    hint_nats: Tensor

    def run(self) -> Tensor:
        return Blender(self.blend, self.subject.tokens, self.nats, self.hint_nats, self.subject.vocab_size).run()

    def verdicts(self, rows: dict[int, Tensor]) -> list[Verdict]:
        """A short text leaves a blend cold, and its faults unseen. Then it is also probed with smaller batches."""
        stages, batch = {"blend": self}, max(1, len(self.nats) // _UPDATES)
        if self.blend.batch_after(0) > batch:
            stages[f"blend, warmed by batch={batch}"] = replace(self, blend=replace(self.blend, batch=batch))
        verdicts = []
        for stage, probes in stages.items():
            found: list[Verdict] = []
            with progress("Probing the blend") as advance:
                for done, position in enumerate(sorted(rows), 1):
                    found += probes._probe(position, rows[position])
                    advance(done / len(rows))
            verdicts += worst(stage, found)
        return verdicts

    def _probe(self, position: int, row: Tensor) -> Iterator[Verdict]:
        """`row` is the model's. Its total has been judged already, and its rounding must not count against a blend."""
        row = (row + (-row).logsumexp(0)).to(self.nats.device)
        control, updates = self._blender(self.subject, position, row)
        blended = self._every_loss(control, position, row)
        control.step()
        place, moved = f"target {position:,} (after {updates:,} updates)", []
        for token in self.subject.rivals(position, blended):
            subject = self.subject.changed(np.arange(len(self.nats)) >= position, position, token)
            changed, _ = self._blender(subject, position, row)
            changed.step()
            expected = torch.cat([control.nats[:position], blended[token, None]])
            found = changed.nats[: position + 1]
            moved.append(torch.where(found == expected, 0, (found - expected).abs()).max())
        gap = float(torch.stack(moved).max())
        evidence = f"changing {place} and those after it moved the losses up to it by {gap:.2g} nats at most"
        causal = Verdict("causal", Status.of_gap(gap, EXACT), f"{evidence} (tolerance {EXACT:.2g})", gap)
        yield causal
        if causal.status == Status.PASS:
            yield total_probability(blended, f"at {place}")
        else:
            yield Verdict("normalised", Status.NOT_CHECKED, f"at {place}, the distribution depends on the target")

    def _blender(self, subject: Subject, position: int, row: Tensor) -> tuple[Blender, int]:
        """One that is about to score `position`, and how many updates it has made."""
        tokens, nats, hint_nats = subject.tokens, self.nats.double().clone(), self.hint_nats.double().clone()
        if subject is not self.subject:  # the model's later losses tell of the later text too
            nats[position:], hint_nats[position:] = nats[position:].flip(0), hint_nats[position:].flip(0)
        nats[position] = row[tokens[position + 1]]
        if (hints := self.blend.hints(tokens)) is not None:
            hint_nats[position] = row[hints[position]]
        blender, updates = Blender(self.blend, tokens, nats, hint_nats, subject.vocab_size), 0
        while blender.done + len(blender.upcoming().nats) <= position:
            blender.step()
            updates += 1
        return blender, updates

    def _every_loss(self, blender: Blender, position: int, row: Tensor) -> Tensor:
        """The blend scores its batch once for each token as the target. The batch ends with the row that follows."""
        index, losses = position - blender.done, torch.empty_like(row)
        batch = Batch._make(None if column is None else column[: index + 2].clone() for column in blender.upcoming())
        for token in range(len(row)):
            batch.targets[index], batch.inputs[index + 1 :], batch.nats[index] = token, token, row[token]
            losses[token] = self.blend.score(blender.memory, batch)[index]
        return losses
