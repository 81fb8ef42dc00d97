"""Muon: Nesterov momentum, made orthogonal by a Newton-Schulz iteration."""

import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import cycle

import torch
from torch import Tensor

from pgolf.kernels.muon import Coefficients, load_muon
from pgolf.system import collectives, ranks
from pgolf.system.collectives import Later


def normalise_neurons(updates: Tensor, second_moment: Tensor, beta: float) -> Tensor:
    """NorMuon: even out the rows, or columns, by their running mean square, and keep each matrix's norm."""
    exact = updates.float()
    across = 1 if second_moment.shape[1] == 1 else 2
    second_moment.lerp_(exact.square().mean(across, keepdim=True), 1 - beta)
    even = exact * second_moment.clamp(min=1e-10).rsqrt()
    before, after = (torch.linalg.matrix_norm(each, keepdim=True) for each in (exact, even))
    return (even * (before / after.clamp(min=1e-10))).to(updates.dtype)


class Muon:
    """Matrices of one shape are a bucket, and each rank orthogonalises its part of each. `equalise_rows` is MuonEq-R.

    A step is `apply(updates(gradients()))`. Each call only starts its messages, and the next waits bucket by bucket.
    """

    def __init__(
        self,
        matrices: Iterable[Tensor],
        coefficients: Coefficients,
        equalise_rows: bool,
        dtype: torch.dtype,
        normuon_beta: float | None = None,
        cautious: bool = False,
    ) -> None:
        by_shape = defaultdict(list)
        for matrix in matrices:
            by_shape[matrix.shape].append(matrix)
        self.buckets: list[list] = list(by_shape.values())
        self.velocities = [
            bucket[0].new_zeros(collectives.each(len(bucket)), *bucket[0].shape) for bucket in self.buckets
        ]
        self.coefficients, self.equalise_rows, self.dtype = coefficients, equalise_rows, dtype
        self.normuon_beta, self.cautious = normuon_beta, cautious
        self.second_moments = [] if normuon_beta is None else list(map(_zero_for_each_neuron, self.velocities))

    def gradients(self) -> list[Later]:
        """This rank's part of each bucket, summed over ranks."""
        return [collectives.scatter([matrix.grad for matrix in bucket]) for bucket in self.buckets]

    def updates(self, gradients: list[Later], momentum: float) -> list[Later]:
        updates = []
        for index, (velocity, arrived) in enumerate(zip(self.velocities, gradients, strict=True)):
            kernels = load_muon(velocity.device)
            update = kernels.nesterov(arrived(), velocity, momentum, self.equalise_rows, self.dtype)
            update = kernels.orthogonalise(update, self.coefficients)
            if self.normuon_beta is not None:
                update = normalise_neurons(update, self.second_moments[index], self.normuon_beta)
            updates.append(collectives.gather(update, len(self.buckets[index])))
        return updates

    @torch.no_grad()
    def apply(self, updates: list[Later], lr: float, weight_decay: float) -> None:
        for bucket, arrived in zip(self.buckets, updates, strict=True):
            rows, columns = bucket[0].shape
            # With the weights' dtype and strides, the whole bucket is one launch.
            update = arrived().to(bucket[0].dtype, memory_format=torch.contiguous_format, copy=True)
            if self.cautious:  # only where the update also moves the weight towards 0
                weights = torch.stack(bucket)
                torch._foreach_add_(bucket, (weights * (update * weights >= 0)).unbind(), alpha=-lr * weight_decay)
            else:
                torch._foreach_mul_(bucket, 1 - lr * weight_decay)
            torch._foreach_add_(bucket, update.unbind(), alpha=-lr * math.sqrt(max(1, rows / columns)))

    def state(self) -> list[Tensor]:
        """Each bucket's velocities, then any second moments, whole, so that any number of ranks can go on."""
        parts = zip(self.velocities + self.second_moments, cycle(self.buckets))
        return [collectives.gather(part, len(bucket))() for part, bucket in parts]

    def restore(self, state: list[Tensor]) -> None:
        for part, whole in zip(self.velocities + self.second_moments, state, strict=True):
            part.copy_(collectives.padded(list(whole)).chunk(ranks.world_size())[ranks.rank()])


def _zero_for_each_neuron(matrices: Tensor) -> Tensor:
    """For each row, or each column if there are more of those."""
    count, rows, columns = matrices.shape
    return matrices.new_zeros((count, rows, 1) if rows >= columns else (count, 1, columns))
