"""One layer: a mixer and an MLP, one after the other or side by side."""

from typing import Any

import torch
from torch import Tensor, nn

from pgolf.kernels.norm import rms_norm
from pgolf.model.architecture import Architecture
from pgolf.model.documents import Segments
from pgolf.model.parts import LayerState, built, scaled_output


class Layer(nn.Module):
    def __init__(self, architecture: Architecture, index: int) -> None:
        super().__init__()
        width, letter = architecture.width, architecture.layers[index]
        self.sub_norm = architecture.sub_norm
        self.gain = (index + 1) ** -0.5 if architecture.depth_scale else 1.0
        self.mix = nn.Parameter(torch.stack([torch.ones(width), torch.zeros(width)]))
        self.mixer = built(nn.Module, architecture.mixers[letter], width)
        if not hasattr(self.mixer, "out"):
            self.mixer.out = nn.Identity()
        self.mixer_scale = nn.Parameter(torch.ones(width))
        self.mlp = built(nn.Module, architecture.mlp_of(letter), width)
        self.mlp_scale = nn.Parameter(torch.ones(width))
        repeats = architecture.visits().count(index) - 1 if architecture.untie_mlps else 0
        # Each is called `mlp`, so that a recipe's rule for *.mlp.* covers it.
        self.repeats: Any = nn.ModuleList(
            nn.ModuleDict({"mlp": built(nn.Module, architecture.mlp_of(letter), width)}) for _ in range(repeats)
        )

    @property
    def mlps(self) -> list[nn.Module]:
        """The first visit's, and then those that repeat visits have to themselves."""
        return [self.mlp, *(repeat.mlp for repeat in self.repeats)]

    def forward(
        self,
        x: Tensor,
        second: Tensor | None,
        embedded: Tensor,
        segments: Segments | None,
        state: LayerState,
        shares: Tensor | None,
        values: Tensor | None = None,
        which_mlp: int = 0,
    ) -> tuple[Tensor, Tensor | None, LayerState]:
        """Both residual streams after this layer, and the mixer's state. A `second` stream comes with its `shares`."""
        mixer_input, mixed, state = self.attend(x, embedded, segments, state, values)
        if second is None or shares is None:
            x = mixer_input + mixed
            return x + self.feed(x, which_mlp), None, state
        fed = self.feed(second, which_mlp)
        keep, of_mixer, of_mlp = shares
        x = keep[0] * x + of_mixer[0] * mixed + of_mlp[0] * fed
        return x, keep[1] * second + of_mixer[1] * mixed + of_mlp[1] * fed, state

    def attend(
        self, x: Tensor, embedded: Tensor, segments: Segments | None, state: LayerState, values: Tensor | None = None
    ) -> tuple[Tensor, Tensor, LayerState]:
        """`x` with its share of the embedding, what the mixer adds to that, and the mixer's state."""
        keep, inject = self.mix.to(x.dtype)
        x = torch.addcmul(keep * x, inject, embedded)
        more = () if values is None else (values,)
        y, state = self.mixer(rms_norm(x, self.gain), segments, state, *more)
        if self.sub_norm:
            y = rms_norm(y)
        return x, scaled_output(self.mixer.out, y, self.mixer_scale), state

    def feed(self, x: Tensor, which_mlp: int = 0) -> Tensor:
        """What the MLP adds."""
        mlp = self.repeats[which_mlp - 1].mlp if which_mlp else self.mlp
        return scaled_output(mlp, rms_norm(x, self.gain), self.mlp_scale)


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
