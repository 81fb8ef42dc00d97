from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pgolf.model.parts import Matrix, Mixer, MixerSettings
from pgolf.settings import Count


@dataclass(frozen=True)
class ShortConv(MixerSettings):
    component = "short_conv"  # the name of its YAML file, which is what checkpoints store
    recurrent = True  # its state runs on through the ends of documents

    taps: Count

    def build(self, width: int) -> Mixer:
        return ShortConvMixer(width, self.taps)


class Earlier(NamedTuple):
    values: Tensor  # (batch, taps - 1, width)


class ShortConvMixer(Mixer):
    def __init__(self, width: int, taps: int) -> None:
        super().__init__()
        self.project = Matrix(width, 2 * width)
        self.taps = nn.Parameter(torch.full([taps, width], 1 / taps))
        self.out = Matrix(width, width, zero=True)  # the layer applies it

    def forward(self, x: Tensor, segments: object, state: Earlier | None) -> tuple[Tensor, Earlier]:
        length = x.shape[1]
        gate, values = self.project(x).chunk(2, -1)
        earlier = self.sampling_state(len(x), length) if state is None else state
        values = torch.cat([earlier.values, values], 1)
        y = sum(tap * values[:, lag : lag + length] for lag, tap in enumerate(self.taps.to(x.dtype)))
        return y * gate.sigmoid(), Earlier(values[:, length:])

    def sampling_state(self, batch: int, length: int) -> Earlier:
        taps, width = self.taps.shape
        return Earlier(self.out.weight.new_zeros(batch, taps - 1, width))
