"""An MLP: GPT-2's, from plain PyTorch modules."""

from dataclasses import dataclass

from torch import nn

from pgolf.components import Count, MLPSettings


@dataclass(frozen=True)
class Gelu(MLPSettings):
    component = "gelu"

    expand: Count

    def build(self, width: int) -> nn.Module:
        up = nn.Linear(width, self.expand * width)
        down = nn.Linear(self.expand * width, width, bias=False)
        nn.init.zeros_(down.weight)
        return nn.Sequential(up, nn.GELU(), down)
