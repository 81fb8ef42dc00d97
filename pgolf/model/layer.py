"""One layer: a mixer and an MLP, one after the other or side by side."""

import torch
from torch import Tensor, nn

from pgolf.kernels.mlp import FusedMLP, squared_leaky_relu
from pgolf.kernels.norm import rms_norm
from pgolf.model.architecture import Architecture
from pgolf.model.documents import Segments
from pgolf.model.parts import LayerState, Matrix


class MLP(nn.Module):
    def __init__(self, width: int, hidden: int, slope: float) -> None:
        super().__init__()
        self.slope = slope
        self.up = Matrix(width, hidden)
        self.down = Matrix(hidden, width, zero=True)
        self.fused: FusedMLP | None = None

    def forward(self, x: Tensor, scale: Tensor) -> Tensor:
        if self.fused:
            return self.fused(x, self.up.weight, self.down.scaled(scale), self.slope)
        return self.down(squared_leaky_relu(self.up(x), self.slope), scale)


class Layer(nn.Module):
    def __init__(self, architecture: Architecture, index: int) -> None:
        super().__init__()
        width = architecture.width
        self.gain = (index + 1) ** -0.5 if architecture.depth_scale else 1.0
        self.mix = nn.Parameter(torch.stack([torch.ones(width), torch.zeros(width)]))
        self.mixer = architecture.mixers[architecture.layers[index]].build(width)
        self.mixer_scale = nn.Parameter(torch.ones(width))
        self.mlp = MLP(width, round(architecture.mlp_expand * width), architecture.mlp_slope)
        self.mlp_scale = nn.Parameter(torch.ones(width))

    def forward(
        self,
        x: Tensor,
        second: Tensor | None,
        embedded: Tensor,
        segments: Segments | None,
        state: LayerState,
        shares: Tensor | None,
    ) -> tuple[Tensor, Tensor | None, LayerState]:
        """Both residual streams after this layer, and the mixer's state. A `second` stream comes with its `shares`."""
        mixer_input, mixed, state = self.attend(x, embedded, segments, state)
        if second is None or shares is None:
            x = mixer_input + mixed
            return x + self.feed(x), None, state
        fed = self.feed(second)
        keep, of_mixer, of_mlp = shares
        x = keep[0] * x + of_mixer[0] * mixed + of_mlp[0] * fed
        return x, keep[1] * second + of_mixer[1] * mixed + of_mlp[1] * fed, state

    def attend(
        self, x: Tensor, embedded: Tensor, segments: Segments | None, state: LayerState
    ) -> tuple[Tensor, Tensor, LayerState]:
        """`x` with its share of the embedding, what the mixer adds to that, and the mixer's state."""
        keep, inject = self.mix.to(x.dtype)
        x = torch.addcmul(keep * x, inject, embedded)
        y, state = self.mixer(rms_norm(x, self.gain), segments, state)
        return x, self.mixer.out(y, self.mixer_scale), state

    def feed(self, x: Tensor) -> Tensor:
        """What the MLP adds."""
        return self.mlp(rms_norm(x, self.gain), self.mlp_scale)


class ResidualStreams(nn.Module):
    """Parallel residuals. The mixer reads the first stream, the MLP the second, and each writes to both."""

    def __init__(self, layers: int) -> None:
        super().__init__()
        self.keep = nn.Parameter(torch.full([layers, 2], 1.1))
        self.post = nn.Parameter(torch.ones(layers, 2, 2))  # layer, mixer or MLP, stream

    def shares(self, layer: int) -> Tensor:
        """What each stream takes of itself, of the mixer and of the MLP: (3, streams)."""
        return torch.cat([self.keep[layer][None], self.post[layer]])


def add_skip(x: Tensor, encoded: Tensor, weight: Tensor, gate: Tensor | None) -> Tensor:
    """A U-Net skip: `encoded` is an earlier layer's output."""
    if gate is None:
        return torch.addcmul(x, weight.to(x.dtype), encoded)
    gate = gate.sigmoid()
    return torch.addcmul(gate.to(x.dtype) * x, ((1 - gate) * weight).to(x.dtype), encoded)
