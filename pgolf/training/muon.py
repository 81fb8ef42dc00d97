"""Muon: Nesterov momentum, made orthogonal by a Newton-Schulz iteration."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

Coefficients = Sequence[Sequence[float]]  # (a, b, c) for each step of the iteration


def orthogonalise(matrices: Tensor, coefficients: Coefficients) -> Tensor:
    """Bring the singular values of each of (count, rows, columns) close to 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / (torch.linalg.matrix_norm(x, keepdim=True) + 1e-7)
    for a, b, c in coefficients:
        gram = x @ x.mT
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, factor, x, beta=a)
    return x.mT if tall else x


class Muon(torch.optim.Optimizer):
    """Matrices of one shape are updated as one batch. `equalise_rows` is MuonEq-R."""

    def __init__(
        self,
        matrices: Iterable[Tensor],
        lr: float,
        momentum: float,
        weight_decay: float,
        coefficients: Coefficients,
        equalise_rows: bool,
        dtype: torch.dtype,
    ) -> None:
        by_shape = defaultdict(list)
        for matrix in matrices:
            by_shape[matrix.shape].append(matrix)
        groups = [{"params": group} for group in by_shape.values()]
        super().__init__(groups, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        self.coefficients, self.equalise_rows, self.dtype = coefficients, equalise_rows, dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            matrices, lr, momentum = group["params"], group["lr"], group["momentum"]
            gradients = torch.stack([matrix.grad for matrix in matrices])
            state = self.state[matrices[0]]
            if not state:
                state["velocity"] = torch.zeros_like(gradients)
            velocity = torch.add(gradients, state["velocity"], alpha=momentum, out=state["velocity"])
            update = gradients.add_(velocity, alpha=momentum).to(self.dtype)
            if self.equalise_rows:
                update = F.normalize(update, dim=-1, eps=1e-7)
            update = orthogonalise(update, self.coefficients)
            rows, columns = matrices[0].shape
            torch._foreach_mul_(matrices, 1 - lr * group["weight_decay"])
            torch._foreach_add_(
                matrices, gradients.copy_(update).unbind(), alpha=-lr * math.sqrt(max(1, rows / columns))
            )
