"""Rotary positions. Of the first R channels of a head, j and j + R/2 turn together; the others stay as they are."""

import torch
from torch import Tensor


# An op, so that the compiler reads the table instead of taking a sine for every element of every head. It is not
# cached either: a cache could outlive the grad mode that it was made in.
@torch.library.custom_op("pgolf::rotation", mutates_args=())
def rotation(positions: Tensor, channels: int, rotating: int, base: float) -> Tensor:
    """Cosines, and sines signed for each half of a pair: (2, batch, time, 1, channels / R, 2, R/2)."""
    # Float64, since a packed row has positions near 100,000.
    frequency = positions.new_zeros(channels // rotating, 1, rotating // 2, dtype=torch.float64)
    frequency[0] = base ** (torch.arange(0, rotating, 2, dtype=torch.float64, device=positions.device) / -rotating)
    angle = positions[..., None, None, None, None] * torch.cat([frequency, -frequency], 1)
    return torch.stack([angle.cos(), angle.sin()]).float()


@rotation.register_fake
def _(positions: Tensor, channels: int, rotating: int, base: float) -> Tensor:
    return positions.new_empty(2, *positions.shape, 1, channels // rotating, 2, rotating // 2, dtype=torch.float32)


def rotate(x: Tensor, table: Tensor) -> Tensor:
    """`x` is (batch, time, heads, channels). The result is float32."""
    pairs = x.unflatten(-1, table.shape[-3:])
    return torch.addcmul(pairs * table[0], pairs.flip(-2), table[1]).flatten(-3)
