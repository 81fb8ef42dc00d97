"""Muon: Nesterov momentum, made orthogonal by a Newton-Schulz iteration."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from pgolf.system import collectives, ranks
from pgolf.system.collectives import Later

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


class Muon:
    """Matrices of one shape are a bucket, and each rank orthogonalises its part of each. `equalise_rows` is MuonEq-R.

    A step is `apply(updates(gradients()))`. Each call only starts its messages, and the next waits bucket by bucket.
    """

    def __init__(
        self, matrices: Iterable[Tensor], coefficients: Coefficients, equalise_rows: bool, dtype: torch.dtype
    ) -> None:
        by_shape = defaultdict(list)
        for matrix in matrices:
            by_shape[matrix.shape].append(matrix)
        self.buckets: list[list] = list(by_shape.values())
        self.velocities = [
            bucket[0].new_zeros(collectives.each(len(bucket)), *bucket[0].shape) for bucket in self.buckets
        ]
        self.coefficients, self.equalise_rows, self.dtype = coefficients, equalise_rows, dtype

    def gradients(self) -> list[Later]:
        """This rank's part of each bucket, summed over ranks."""
        return [collectives.scatter([matrix.grad for matrix in bucket]) for bucket in self.buckets]

    def updates(self, gradients: list[Later], momentum: float) -> list[Later]:
        updates = []
        for bucket, velocity, arrived in zip(self.buckets, self.velocities, gradients, strict=True):
            gradient = arrived()
            torch.add(gradient, velocity, alpha=momentum, out=velocity)
            update = gradient.add_(velocity, alpha=momentum).to(self.dtype)
            if self.equalise_rows:
                update = F.normalize(update, dim=-1, eps=1e-7)
            updates.append(collectives.gather(orthogonalise(update, self.coefficients), len(bucket)))
        return updates

    @torch.no_grad()
    def apply(self, updates: list[Later], lr: float, weight_decay: float) -> None:
        for bucket, arrived in zip(self.buckets, updates, strict=True):
            rows, columns = bucket[0].shape
            # With the weights' dtype and strides, the whole bucket is one launch.
            update = arrived().to(bucket[0].dtype, memory_format=torch.contiguous_format, copy=True)
            torch._foreach_mul_(bucket, 1 - lr * weight_decay)
            torch._foreach_add_(bucket, update.unbind(), alpha=-lr * math.sqrt(max(1, rows / columns)))

    def state(self) -> list[Tensor]:
        """Each bucket's velocities from all ranks, so that any number of ranks can go on from them."""
        return [
            collectives.gather(part, len(bucket))() for part, bucket in zip(self.velocities, self.buckets, strict=True)
        ]

    def restore(self, state: list[Tensor]) -> None:
        for velocity, whole in zip(self.velocities, state, strict=True):
            velocity.copy_(collectives.padded(list(whole)).chunk(ranks.world_size())[ranks.rank()])
