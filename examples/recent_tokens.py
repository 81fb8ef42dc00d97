"""A blend: the model, mixed with fading counts of the tokens that have been scored."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pgolf.components import Batch, Blend, Memory, Share, mix


@dataclass(frozen=True)
class RecentTokens(Blend):
    weight: Share
    keep: Share  # of the counts, at each update

    def start(self, vocab_size: int, device: torch.device) -> Memory:
        return {"counts": torch.ones(vocab_size, dtype=torch.float64, device=device)}

    def score(self, memory: Memory, batch: Batch) -> Tensor:
        probs = memory["counts"] / memory["counts"].sum()
        return mix(batch.nats, probs[batch.targets], torch.full_like(batch.nats, self.weight))

    def update(self, memory: Memory, batch: Batch) -> None:
        counts = memory["counts"]
        counts.mul_(self.keep).add_(torch.bincount(batch.targets, minlength=len(counts)))
