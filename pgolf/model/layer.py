"""One layer: a mixer and an MLP, one after the other or side by side."""

from typing import Any

import torch
from torch import Tensor, nn

from pgolf.kernels.norm import rms_norm
from pgolf.model.architecture import Architecture
from pgolf.model.attention import AttentionMixer
from pgolf.model.documents import Segments
from pgolf.model.parts import LayerState, built, scaled_output


class Layer(nn.Module):
    def __init__(self, architecture: Architecture, index: int) -> None:
        super().__init__()
        width, letter = architecture.width, architecture.layers[index]
        self.sub_norm = architecture.sub_norm
        self.gain: Any = architecture.gain(index)  # a tensor, where layers share a compiled graph
        self.mix = nn.Parameter(torch.stack([torch.ones(width), torch.zeros(width)]))  # for `enter_layer`
        self.mixer = built(nn.Module, architecture.mixers[letter], width)
        if not hasattr(self.mixer, "out"):
            self.mixer.out = nn.Identity()
        if isinstance(self.mixer, AttentionMixer):
            self.mixer.feeds_a_norm = self.sub_norm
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
        normalised: Tensor,
        second: Tensor | None,
        segments: Segments | None,
        state: LayerState,
        shares: Tensor | None,
        values: Tensor | None = None,
        which_mlp: int = 0,
    ) -> tuple[Tensor, Tensor | None, LayerState]:
        """Both residual streams after this layer, and the mixer's state.

        `x` and `normalised` are from `enter_layer`. A `second` stream comes with its `shares`.
        """
        more = () if values is None else (values,)
        y, state = self.mixer(normalised, segments, state, *more)
        if self.sub_norm:
            y = rms_norm(y)
        mixed = scaled_output(self.mixer.out, y, self.mixer_scale)
        mlp = self.repeats[which_mlp - 1].mlp if which_mlp else self.mlp
        if second is not None and shares is not None:
            fed = self._feed(mlp, second)
            keep, of_mixer, of_mlp = shares
            x = keep[0] * x + of_mixer[0] * mixed + of_mlp[0] * fed
            return x, keep[1] * second + of_mixer[1] * mixed + of_mlp[1] * fed, state
        fused_residual = getattr(mlp, "fused_residual", None)
        if fused_residual is not None:
            return fused_residual(x, mixed, self.gain, self.mlp_scale), None, state
        x = x + mixed
        return x + self._feed(mlp, x), None, state

    def _feed(self, mlp: nn.Module, x: Tensor) -> Tensor:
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
