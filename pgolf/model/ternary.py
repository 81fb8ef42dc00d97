"""Ternary weights: training keeps latent float weights, and the forward pass sees them rounded to three levels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pgolf.model.roles import roles_of


def ternary_codes(weight: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """Codes of -1, 0 and 1 in the weight's shape, and the scale of each `group` of a row. The last may be short."""
    columns = weight.shape[1]
    group = min(group, columns)
    groups = F.pad(weight, (0, -columns % group)).unflatten(1, (-1, group))
    sizes = (columns - torch.arange(0, columns, group, device=weight.device)).clamp(max=group)
    scales = (groups.abs().sum(2) / sizes).clamp(min=1e-8)
    codes = (groups / scales[..., None]).round().clamp(-1, 1)
    return codes.flatten(1)[:, :columns], scales


def rounded_to_ternary(weight: Tensor, group: int) -> Tensor:
    codes, scales = ternary_codes(weight, group)
    columns = weight.shape[1]
    return codes * scales.repeat_interleave(min(group, columns), 1)[:, :columns]


def call_rounded(module: nn.Module, group: int | None, inputs: tuple) -> Any:
    """`module(*inputs)`, on ternary matrices if there is a `group`. Gradients reach the latent weights unchanged.

    This is the reference. A copy for a runtime holds rounded weights instead, and has no group.
    """
    if group is None:
        return module(*inputs)
    rounded = {}
    for name, role in roles_of(module).items():
        if role == "matrix":
            weight = module.get_parameter(name)
            rounded[name] = rounded_to_ternary(weight.detach(), group) + (weight - weight.detach())
    return torch.func.functional_call(module, rounded, inputs)
