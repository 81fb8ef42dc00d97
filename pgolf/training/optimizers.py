"""The `optim` component: Muon for the layers' matrices, AdamW for the embedding and for everything small."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from pgolf.errors import require
from pgolf.model.language_model import LanguageModel
from pgolf.settings import Decay, Natural, NonNegative, Positive, Settings, added
from pgolf.system import collectives, ranks
from pgolf.system.runtime import Runtime
from pgolf.training.curves import Curve, try_curve
from pgolf.training.muon import Muon
from pgolf.training.torch_optimizer import TorchOptimizer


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
    normuon_beta: Decay | None = added(None)
    cautious: bool = added(False)
    decay_schedule: Curve | None = added(None)  # multiplies `weight_decay`
    # A torch.optim.Optimizer with its arguments, to take a role from Muon or AdamW.
    matrix: partial | None = added(None)
    embedding: partial | None = added(None)
    scalar: partial | None = added(None)

    def check(self) -> None:
        require(len(self.adam_betas) == 2, "adam_betas must be two numbers")
        require(all(len(step) == 3 for step in self.newton_schulz), "each step of newton_schulz must be [a, b, c]")
        require(not (self.matrix and self.normuon_beta), "normuon_beta is for Muon, which optim.matrix replaces")
        if self.decay_schedule:
            try_curve(self.decay_schedule)

    def build(self, model: LanguageModel, runtime: Runtime) -> "Optimizers":
        return Optimizers(self, model, runtime)


class Optimizers:
    decay_scale = 1.0  # the multiplier of the matrices' weight decay, which the loop sets

    def __init__(self, settings: MuonAdam, model: LanguageModel, runtime: Runtime) -> None:
        self.settings, self.parameters = settings, list(model.parameters())
        weights = _by_role(model)
        self.others: dict[str, TorchOptimizer] = {}
        self._other_parameters: list = []
        for role, factory, lr, decay in (
            ("matrix", settings.matrix, settings.matrix_lr, settings.weight_decay),
            ("embedding", settings.embedding, settings.embedding_lr, settings.embedding_decay),
            ("scalar", settings.scalar, settings.scalar_lr, settings.scalar_decay),
        ):
            if factory and weights[role]:
                self.others[role] = TorchOptimizer(role, factory, weights[role], lr, decay)
                self._other_parameters += weights[role]
                weights[role] = []

        variant = settings.normuon_beta, settings.cautious
        self.muon = Muon(weights["matrix"], settings.newton_schulz, settings.equalise_rows, runtime.dtype, *variant)
        groups = [
            {"params": weights["embedding"], "weight_decay": 0 if settings.cautious else settings.embedding_decay},
            {"params": weights["scalar"], "weight_decay": 0 if settings.cautious else settings.scalar_decay},
        ]
        beta1, beta2 = map(float, settings.adam_betas)
        self.adam = torch.optim.AdamW(groups, betas=(beta1, beta2), eps=settings.adam_eps, fused=True)
        self._adam_parameters: list = weights["embedding"] + weights["scalar"]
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
        whole_gradients = [parameter.grad for parameter in self._adam_parameters + self._other_parameters]
        wait_for_whole = collectives.all_reduce(whole_gradients)
        if settings.clip and ranks.grouped():  # only the whole batch's gradient, or ranks would change the result
            wait_for_whole()
            _clip([arrived() for arrived in muon_gradients], whole_gradients, settings.clip)
        updates = self.muon.updates(muon_gradients, momentum)
        wait_for_whole()
        if settings.cautious:
            self._decay_adam_cautiously()
        self.adam.step()
        for role, optimizer in self.others.items():
            optimizer.step(lr_scale, self.decay_scale if role == "matrix" else 1.0)
        self.muon.apply(updates, lr_scale * settings.matrix_lr, self.decay_scale * settings.weight_decay)

    def state(self) -> dict[str, Tensor]:
        state = {f"muon/{index}": whole for index, whole in enumerate(self.muon.state())} | self._adam_state()
        for optimizer in self.others.values():
            state |= optimizer.state()
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        parts = len(self.muon.velocities) + len(self.muon.second_moments)
        self.muon.restore([state[f"muon/{index}"] for index in range(parts)])
        for name, tensor in self._adam_state().items():
            tensor.copy_(state[name])
        for optimizer in self.others.values():
            optimizer.restore(state)

    @torch.no_grad()
    def _decay_adam_cautiously(self) -> None:
        """Only where the coming update, which has the sign of its first moment, moves the weight towards 0."""
        decays = self.settings.embedding_decay, self.settings.scalar_decay
        for group, decay in zip(self.adam.param_groups, decays, strict=True):
            weights = group["params"]
            if not (decay and weights):
                continue
            moments = [self.adam.state[weight]["exp_avg"] for weight in weights]
            masks = torch._foreach_lerp(moments, [weight.grad for weight in weights], 1 - group["betas"][0])
            torch._foreach_mul_(masks, weights)
            torch._foreach_sign_(masks)
            torch._foreach_clamp_min_(masks, 0)
            torch._foreach_mul_(masks, weights)
            torch._foreach_add_(weights, masks, alpha=-group["lr"] * decay)

    def _adam_state(self) -> dict[str, Tensor]:
        states = enumerate(self.adam.state[parameter] for parameter in self._adam_parameters)
        return {f"adam/{index}/{key}": tensor for index, state in states for key, tensor in state.items()}


def _by_role(model: LanguageModel) -> dict[str, list[nn.Parameter]]:
    roles = model.roles()
    weights: dict[str, list[nn.Parameter]] = {"matrix": [], "embedding": [], "scalar": []}
    for name, parameter in model.named_parameters():
        weights[roles[name]].append(parameter)
    return weights


def _clip(divided: list[Tensor], whole: list[Tensor], limit: float) -> None:
    """Bound the joint norm of gradients of which each rank has a part, and of others that all ranks have."""
    norm = torch.nn.utils.get_total_norm
    total = (ranks.all_reduce(norm(divided).square()) + norm(whole).square()).sqrt()
    torch._foreach_mul_([*divided, *whole], (limit / (total + 1e-6)).clamp(max=1))
