"""A mixer: a GRU whose gate ignores its state, so that a whole window runs at once (Feng et al., 2024)."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pgolf.components import Count, Mixer, MixerSettings, Segments


@dataclass(frozen=True)
class MinGRU(MixerSettings):
    component = "min_gru"
    recurrent = True  # its state runs on through the ends of documents

    expand: Count

    def build(self, width: int) -> Mixer:
        return MinGRUMixer(width, self.expand * width)


class Hidden(NamedTuple):
    last: Tensor  # (batch, 1, channels), float32


class MinGRUMixer(Mixer):
    """h[t] = (1 − z[t]) · h[t − 1] + z[t] · candidate[t]"""

    def __init__(self, width: int, channels: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, 2 * channels, bias=False)
        self.out = nn.Linear(channels, width, bias=False)  # the layer applies it
        nn.init.zeros_(self.out.weight)

    def forward(self, x: Tensor, segments: Segments | None, state: Hidden | None) -> tuple[Tensor, Hidden]:
        gate, candidate = self.project(x).float().chunk(2, -1)
        # In logarithms, since the product of many gates underflows.
        kept = F.logsigmoid(-gate).cumsum(1)
        added = F.logsigmoid(gate) + F.logsigmoid(candidate)
        hidden = (kept + (added - kept).logcumsumexp(1)).exp()
        if state is not None:
            hidden = hidden + kept.exp() * state.last
        return hidden.to(x.dtype), Hidden(hidden[:, -1:])

    def sampling_state(self, batch: int, length: int) -> Hidden:
        return Hidden(self.out.weight.new_zeros(batch, 1, self.out.in_features, dtype=torch.float32))
