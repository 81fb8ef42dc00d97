"""The `ttt` components: how the model learns from text that it has already been scored on."""

import math
from dataclasses import dataclass
from typing import Literal

import torch

from pgolf.errors import require
from pgolf.model.language_model import LanguageModel
from pgolf.settings import Count, Decay, Natural, NonNegative, Settings


@dataclass(frozen=True)
class ChunkTraining(Settings):
    """After each chunk of windows is scored, step on its mean loss."""

    windows: Count
    lr: NonNegative
    optimizer: Literal["sgd", "adamw"]
    momentum: Decay  # AdamW's β₁
    epochs: Count
    frozen_layers: Natural
    schedule: Literal["constant", "cosine"]
    warmup: Decay  # the share of the chunks over which the rate rises

    def check_model(self, model: LanguageModel) -> None:
        layers = len(model.layers)
        require(self.frozen_layers <= layers, f"ttt.frozen_layers={self.frozen_layers}, but the model has {layers}")

    def build(self, model: LanguageModel) -> torch.optim.Optimizer:
        frozen = set(model.layers[: self.frozen_layers].parameters())
        parameters = [parameter for parameter in model.parameters() if parameter not in frozen]
        if self.optimizer == "adamw":
            return torch.optim.AdamW(parameters, self.lr, betas=(float(self.momentum), 0.999), weight_decay=0.0)
        return torch.optim.SGD(parameters, self.lr, self.momentum)

    def lr_at(self, chunk: int, chunks: int) -> float:
        rising = int(self.warmup * chunks)
        if chunk < rising:
            return self.lr * (chunk + 1) / (rising + 1)
        if self.schedule == "cosine":
            return self.lr * (1 + math.cos(math.pi * (chunk - rising) / (chunks - rising))) / 2
        return self.lr
