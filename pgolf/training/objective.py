"""The `train.objective` component: the loss that training lowers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import nn

from pgolf.model.architecture import Architecture
from pgolf.settings import Settings

OBJECTIVE = "objective"  # a part of the model while it trains, so that its weights are treated like any other


@dataclass(frozen=True)
class Objective(Settings, ABC):
    """Takes the place of the next token's loss in training. Scoring never uses it."""

    @abstractmethod
    def build(self, architecture: Architecture) -> nn.Module:
        """A module whose `forward(model, hidden, inputs, targets)` returns the loss, summed over a micro-batch.

        `inputs` and `targets` are tokens, (rows, time), and `hidden` is the model's output, (rows, time, width). The
        usual loss is `model.nats(hidden, targets).sum()`. The framework divides by the number of targets in the step.
        The module's own weights get roles like the model's. They are trained and resumed, but never stored with it.
        """
