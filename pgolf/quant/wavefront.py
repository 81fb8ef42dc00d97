"""Trellis rounding with error feedback along both rows and columns.

With a Hessian G ⊗ H, a weight should make up for the errors of all weights above it and to its left. The weights of
one anti-diagonal owe one another nothing, so each anti-diagonal is rounded at once, as a path through the trellis.
"""

import torch
from torch import Tensor
from torch.linalg import vecdot

from pgolf.kernels.trellis import codes_of, load_best_path

_LARGEST_POINT = 60_000  # keeps codes within 16 bits


def round_on_trellis(weights: Tensor, steps: Tensor, row_feedback: Tensor | None, column_feedback: Tensor) -> Tensor:
    """Codes for a batch of matrices (count, rows, columns). The feedbacks are the U of G and of H, for each."""
    best_path = load_best_path(weights.device)
    _, rows, columns = weights.shape
    # Upside down, anti-diagonals are diagonals, and every operand below is a plain slice.
    weights, steps = weights.flip(1), steps.flip(1)
    from_left = column_feedback.mT.contiguous()
    from_above = None if row_feedback is None else row_feedback.mT.flip(1, 2).contiguous()
    points, errors = torch.zeros_like(weights), torch.zeros_like(weights)
    row_errors = torch.zeros_like(weights.mT, memory_format=torch.contiguous_format)  # (errors · U of H)ᵀ
    for offset in range(1 - rows, columns):
        left, right = max(0, offset), min(columns, rows + offset)
        top, bottom = left - offset, right - offset
        weight, step = weights.diagonal(offset, 1, 2), steps.diagonal(offset, 1, 2)
        owed = vecdot(errors[:, top:bottom, :right], from_left[:, left:right, :right])
        target = weight + owed
        if from_above is not None:
            target += vecdot(from_above[:, top:bottom, top:], row_errors[:, left:right, top:])
        point = best_path(target.div_(step).clamp_(-_LARGEST_POINT, _LARGEST_POINT))
        points.diagonal(offset, 1, 2).copy_(point)
        error = torch.addcmul(weight, point, step, value=-1, out=errors.diagonal(offset, 1, 2))
        if from_above is not None:
            torch.add(error, owed, out=row_errors.diagonal(-offset, 1, 2))
    return codes_of(points.flip(1))
