"""The `optim` component: Muon for the layers' matrices, AdamW for the embedding and for everything small."""

from dataclasses import dataclass

import torch

from pgolf.errors import require
from pgolf.model.language_model import EMBEDDING, LanguageModel
from pgolf.runtime import Runtime
from pgolf.settings import Decay, Natural, NonNegative, Positive, Settings
from pgolf.training.muon import Muon


@dataclass(frozen=True)
class MuonAdam(Settings):
    matrix_lr: NonNegative
    embedding_lr: NonNegative
    scalar_lr: NonNegative
    weight_decay: NonNegative
    embedding_decay: NonNegative
    scalar_decay: NonNegative
    clip: Positive | None
    momentum_start: Decay
    momentum: Decay
    momentum_steps: Natural
    equalise_rows: bool
    newton_schulz: list[list[float]]
    adam_betas: list[Decay]
    adam_eps: Positive

    def check(self) -> None:
        require(len(self.adam_betas) == 2, "adam_betas must be two numbers")
        require(all(len(step) == 3 for step in self.newton_schulz), "each step of newton_schulz must be [a, b, c]")

    def build(self, model: LanguageModel, runtime: Runtime) -> "Optimizers":
        return Optimizers(self, model, runtime)


class Optimizers:
    def __init__(self, settings: MuonAdam, model: LanguageModel, runtime: Runtime) -> None:
        self.settings, self.parameters = settings, list(model.parameters())
        matrices = {f"{name}.weight": matrix.weight for name, matrix in model.matrices().items()}
        scalars = [parameter for name, parameter in model.named_parameters() if name not in matrices]
        embedding = matrices.pop(f"{EMBEDDING}.weight")
        self.muon = Muon(
            matrices.values(),
            settings.matrix_lr,
            settings.momentum,
            settings.weight_decay,
            settings.newton_schulz,
            settings.equalise_rows,
            runtime.dtype,
        )
        groups = [
            {"params": [embedding], "weight_decay": settings.embedding_decay},
            {"params": scalars, "weight_decay": settings.scalar_decay},
        ]
        beta1, beta2 = map(float, settings.adam_betas)
        self.adam = torch.optim.AdamW(groups, betas=(beta1, beta2), eps=settings.adam_eps, fused=True)

    def step(self, index: int, rate: float) -> None:
        """Take step number `index`, with every learning rate multiplied by `rate`."""
        settings = self.settings
        warmed = min(1, index / settings.momentum_steps) if settings.momentum_steps else 1
        for group in self.muon.param_groups:
            group["lr"] = rate * settings.matrix_lr
            group["momentum"] = settings.momentum_start + warmed * (settings.momentum - settings.momentum_start)
        for group, lr in zip(self.adam.param_groups, (settings.embedding_lr, settings.scalar_lr), strict=True):
            group["lr"] = rate * lr
        if settings.clip:  # the gradients are those of the whole batch by now, so ranks cannot change the result
            torch.nn.utils.clip_grad_norm_(self.parameters, settings.clip)
        self.muon.step()
        self.adam.step()
