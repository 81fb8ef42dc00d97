"""The `optim` component: Muon for the layers' matrices, AdamW for the embedding and for everything small."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pgolf.errors import require
from pgolf.model.language_model import EMBEDDING, LanguageModel
from pgolf.settings import Decay, Natural, NonNegative, Positive, Settings
from pgolf.system import collectives, ranks
from pgolf.system.runtime import Runtime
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
        self.muon = Muon(matrices.values(), settings.newton_schulz, settings.equalise_rows, runtime.dtype)
        groups = [
            {"params": [embedding], "weight_decay": settings.embedding_decay},
            {"params": scalars, "weight_decay": settings.scalar_decay},
        ]
        beta1, beta2 = map(float, settings.adam_betas)
        self.adam = torch.optim.AdamW(groups, betas=(beta1, beta2), eps=settings.adam_eps, fused=True)
        self._adam_parameters: list = [embedding, *scalars]
        for parameter in self._adam_parameters:  # as its first step would, so that there is something to restore into
            moments = {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
            self.adam.state[parameter] = {"step": parameter.new_zeros(()), **moments}

    def step(self, index: int, lr_scale: float) -> None:
        """Take step number `index`, with every learning rate multiplied by `lr_scale`. Ranks sum their gradients."""
        settings = self.settings
        warmed = min(1, index / settings.momentum_steps) if settings.momentum_steps else 1
        momentum = settings.momentum_start + warmed * (settings.momentum - settings.momentum_start)
        for group, lr in zip(self.adam.param_groups, (settings.embedding_lr, settings.scalar_lr), strict=True):
            group["lr"] = lr_scale * lr
        if settings.clip and not ranks.grouped():
            torch.nn.utils.clip_grad_norm_(self.parameters, settings.clip)

        muon_gradients = self.muon.gradients()
        adam_gradients = [parameter.grad for parameter in self._adam_parameters]
        wait_for_adam = collectives.all_reduce(adam_gradients)
        if settings.clip and ranks.grouped():  # only the whole batch's gradient, or ranks would change the result
            wait_for_adam()
            _clip([arrived() for arrived in muon_gradients], adam_gradients, settings.clip)
        updates = self.muon.updates(muon_gradients, momentum)
        wait_for_adam()
        self.adam.step()
        self.muon.apply(updates, lr_scale * settings.matrix_lr, settings.weight_decay)

    def state(self) -> dict[str, Tensor]:
        return {f"muon/{index}": whole for index, whole in enumerate(self.muon.state())} | self._adam_state()

    def restore(self, state: dict[str, Tensor]) -> None:
        self.muon.restore([state[f"muon/{index}"] for index in range(len(self.muon.buckets))])
        for name, tensor in self._adam_state().items():
            tensor.copy_(state[name])

    def _adam_state(self) -> dict[str, Tensor]:
        states = enumerate(self.adam.state[parameter] for parameter in self._adam_parameters)
        return {f"adam/{index}/{key}": tensor for index, state in states for key, tensor in state.items()}


def _clip(divided: list[Tensor], whole: list[Tensor], limit: float) -> None:
    """Bound the joint norm of gradients of which each rank has a part, and of others that all ranks have."""
    norm = torch.nn.utils.get_total_norm
    total = (ranks.all_reduce(norm(divided).square()) + norm(whole).square()).sqrt()
    torch._foreach_mul_([*divided, *whole], (limit / (total + 1e-6)).clamp(max=1))
