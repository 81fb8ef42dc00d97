"""Low-rank adapters, a set for each row of a batch, attached to a model from outside by hooks."""

from collections import Counter
from functools import partial

import torch
from torch import Tensor, nn

from pgolf.model.language_model import LanguageModel
from pgolf.model.parts import Matrix

HEAD = "head"


class Adapters:
    """Each adds `scale` · BAz. Every visit to a layer has its own, and so has the head.

    Within a layer there is one beside each matrix that reads the mixer's input, one beside the whole mixer, and one
    beside the whole MLP. `model` gets the hooks, and keeps them.
    """

    def __init__(self, model: LanguageModel, rows: int, rank: int, scale: float) -> None:
        self.scale, self.rows = scale, slice(0, rows)  # the rows that are running
        self.down: dict[tuple[str, int], Tensor] = {}  # A, by place and visit
        self.up: dict[tuple[str, int], Tensor] = {}  # B
        self._visits: Counter[str] = Counter()
        tokens, width = model.embed.weight.shape
        zeros = partial(torch.zeros, device=model.embed.weight.device, requires_grad=True)

        def add(place: str, inputs: int, outputs: int, visits: int) -> None:
            for visit in range(visits):
                self.down[place, visit], self.up[place, visit] = zeros(rows, rank, inputs), zeros(rows, outputs, rank)

        add(HEAD, width, tokens, 1)
        model.register_forward_pre_hook(lambda *_: self._visits.clear())
        for index, layer in enumerate(model.layers):
            visits = model.visits.count(index)
            for name, matrix in layer.mixer.named_modules():
                if isinstance(matrix, Matrix) and matrix is not layer.mixer.out:
                    add(f"{index}.{name}", matrix.in_features, matrix.out_features, visits)
                    matrix.register_forward_hook(partial(self._beside_matrix, f"{index}.{name}"))
            for name in ("mixer", "mlp"):
                add(f"{index}.{name}", width, width, visits)
            layer.mixer.register_forward_pre_hook(self._remember_input)
            layer.mixer.out.register_forward_hook(partial(self._beside_mixer, f"{index}.mixer"))
            layer.mlp.register_forward_hook(partial(self._beside_mlp, f"{index}.mlp"))

    def parameters(self) -> list[Tensor]:
        return [*self.down.values(), *self.up.values()]

    @torch.no_grad()
    def randomise(self, seeds: list[int]) -> None:
        """Draw A afresh, each row from its own seed."""
        for row, seed in enumerate(seeds):
            generator = torch.Generator(self.down[HEAD, 0].device).manual_seed(seed)
            for down in self.down.values():
                down[row].uniform_(-(bound := down.shape[2] ** -0.5), bound, generator=generator)

    @torch.no_grad()
    def silence(self) -> None:
        torch._foreach_zero_(list(self.up.values()))

    def apply(self, place: str, visit: int, z: Tensor) -> Tensor:
        down, up = (factors[place, visit][self.rows].to(z.dtype) for factors in (self.down, self.up))
        return (z @ down.mT * self.scale) @ up.mT

    def _next(self, place: str, z: Tensor) -> Tensor:
        self._visits[place] += 1
        return self.apply(place, self._visits[place] - 1, z)

    def _remember_input(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self._mixer_input = inputs[0]

    def _beside_matrix(self, place: str, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return output + self._next(place, inputs[0])

    def _beside_mixer(self, place: str, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return torch.addcmul(output, inputs[1].to(output.dtype), self._next(place, self._mixer_input))

    def _beside_mlp(self, place: str, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return torch.addcmul(output, inputs[1].to(output.dtype), self._next(place, inputs[0]))
