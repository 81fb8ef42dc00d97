"""What a blend must do. It needs the model's probability of each target and of one hint, never the whole row.

Positions count targets: at position p the input is token p, and the target is token p + 1.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pgolf.settings import Count, Settings

Memory = dict[str, Tensor]  # all that a blend has learned


class Batch(NamedTuple):
    """Consecutive positions, one a row. Losses are the model's, in float64."""

    inputs: Tensor
    targets: Tensor
    nats: Tensor
    hints: Tensor | None
    hint_nats: Tensor | None  # infinite where there is no hint
    recalled: Tensor | None

    def rows(self, index: slice | Tensor) -> "Batch":
        return Batch._make(None if column is None else column[index] for column in self)


@dataclass(frozen=True)
class Blend(Settings, ABC):
    batch: Count  # targets between updates

    def hints(self, tokens: Tensor) -> Tensor | None:
        """For each of tokens[1:], another token whose probability is needed, or -1. It reads earlier tokens only."""
        return None

    def recall(self, inputs: Tensor) -> Tensor | None:
        """A row for each input, for what is best found in the whole text at once. Row p reads inputs[: p + 1] only."""
        return None

    def batch_after(self, done: int) -> int:
        """The size of the batch that follows `done` targets."""
        return self.batch

    def start(self, vocab_size: int, device: torch.device) -> Memory:
        return {}

    @abstractmethod
    def score(self, memory: Memory, batch: Batch) -> Tensor:
        """The blended nats of each target. It leaves `memory` as it is."""

    def update(self, memory: Memory, batch: Batch) -> None:
        """Learn from a batch that has been scored."""


def mix(nats: Tensor, probability: Tensor, weight: Tensor) -> Tensor:
    """The loss under (1 − weight) · exp(−nats) + weight · probability. A weight of 0 returns `nats` exactly."""
    return -torch.logaddexp(torch.log1p(-weight) - nats, torch.log(weight * probability))
