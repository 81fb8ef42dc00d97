"""Training the matrices that are not yet rounded to give the float model's predictions, in spite of those that are."""

import torch
from torch import Tensor

from pgolf.model.language_model import LanguageModel
from pgolf.system import collectives
from pgolf.system.runtime import Runtime

_MOMENTUM = 0.7

Factors = tuple[Tensor, Tensor]  # G and H. G may be only a diagonal


class Tuner:
    """`free` holds the matrices that may still move, in float32. They stay the same on every rank."""

    def __init__(
        self, model: LanguageModel, free: dict[str, Tensor], factors: dict[str, Factors], runtime: Runtime
    ) -> None:
        self.free, self.runtime = free, runtime
        self.teacher, self.student = model.for_runtime(runtime), model.for_runtime(runtime)
        self.inverses = {name: [_inverse(factor) for factor in factors[name]] for name in free}
        self.momenta = {name: torch.zeros_like(weight) for name, weight in free.items()}
        for name, weight in free.items():
            self._assign(name, weight)

    def fix(self, rounded: dict[str, Tensor]) -> None:
        for name, weight in rounded.items():
            self._assign(name, weight)
            del self.free[name]

    def step(self, batch: Tensor, length: float) -> None:
        """Each matrix moves along G⁻¹ ∇ H⁻¹, by `length` a weight as G ⊗ H measures it. `batch` is this rank's rows.

        The length is fixed because G ⊗ H underrates a few directions by far, and along them plain steps diverge.
        """
        gradients = self.gradients(batch)
        collectives.all_reduce(gradients)()
        for (name, weight), gradient in zip(self.free.items(), gradients, strict=True):
            left, right = self.inverses[name]
            momentum = self.momenta[name].mul_(_MOMENTUM).add_(gradient)
            direction = (left[:, None] * momentum if left.ndim == 1 else left @ momentum) @ right
            size = (direction * momentum).mean().clamp(min=1e-30).sqrt()
            weight -= length / size * direction
            self._assign(name, weight)

    @torch.enable_grad()
    def gradients(self, batch: Tensor) -> list[Tensor]:
        """Of the KL divergence from the teacher, summed over the tokens."""
        parameters = [self.student.get_parameter(f"{name}.weight").requires_grad_() for name in self.free]
        totals = [torch.zeros_like(weight) for weight in self.free.values()]
        size = self.runtime.rows(2 * batch.shape[1])  # half as many, as in calibration
        for start in range(0, len(batch), size):
            tokens = batch[start : start + size]
            logits = _logits(self.student, tokens)
            with torch.no_grad():
                residuals = logits.softmax(-1).sub_(_logits(self.teacher, tokens).softmax(-1))
            parts = torch.autograd.grad(logits, parameters, residuals, materialize_grads=True)
            for total, part in zip(totals, parts, strict=True):
                total += part
        return totals

    @torch.no_grad()
    def _assign(self, name: str, weight: Tensor) -> None:
        self.student.get_parameter(f"{name}.weight").copy_(weight)


def _logits(model: LanguageModel, tokens: Tensor) -> Tensor:
    return model.logits(model(tokens)[0])


def _inverse(factor: Tensor) -> Tensor:
    return (1 / factor if factor.ndim == 1 else torch.linalg.inv(factor)).float()
