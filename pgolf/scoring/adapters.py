"""Low-rank adapters, a set for each row of a batch, attached to a model from outside by hooks."""

import math
from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pgolf.kernels.rmsprop import load_rmsprop
from pgolf.model.language_model import LanguageModel
from pgolf.model.parts import Matrix

HEAD = "head"

Place = tuple[str, int]  # a name, and which visit to it


class Adapters:
    """Each adds `scale` · BAz. Every visit to a layer has its own, and so has the head.

    Within a layer there is one beside each matrix that reads the mixer's input, one beside the whole mixer, and one
    beside the whole MLP. `model` gets the hooks, and keeps them.

    A row's adapters lie end to end, every A and then every B, so that the first rows are updated in one pass.
    """

    def __init__(self, model: LanguageModel, rows: int, rank: int, scale: float) -> None:
        self.scale, self.first_row = scale, 0  # of those that are running
        self._visits: Counter[str] = Counter()
        places, embedding = self._attach(model), model.embed.weight
        shapes = [(rank, inputs) for inputs, _ in places.values()] + [(outputs, rank) for _, outputs in places.values()]
        sizes = list(map(math.prod, shapes))
        self._downs_end = sum(sizes[: len(places)])
        self.weights, self.squares = (embedding.new_zeros(rows, sum(sizes), dtype=torch.float32) for _ in range(2))
        self._cast, self._gradients = (embedding.new_zeros(rows, sum(sizes)) for _ in range(2))

        def factors(flat: Tensor) -> list[dict[Place, Tensor]]:
            parts = [part.unflatten(1, shape) for part, shape in zip(flat.split(sizes, 1), shapes, strict=True)]
            return [dict(zip(places, half, strict=True)) for half in (parts[: len(places)], parts[len(places) :])]

        self.down, self.up = factors(self._cast)  # A and B
        self._d_down, self._d_up = factors(self._gradients)
        self._bounds = torch.cat([self.weights.new_full([rank * size], size**-0.5) for size, _ in places.values()])
        self._rmsprop = load_rmsprop(embedding.device)

    def randomise(self, seeds: list[int]) -> None:
        """Draw A afresh, each row from its own seed."""
        for downs, seed in zip(self.weights[:, : self._downs_end], seeds, strict=True):
            downs.uniform_(-1, 1, generator=torch.Generator(downs.device).manual_seed(seed)).mul_(self._bounds)

    def restart(self) -> None:
        """Zero B and the optimizer's memory."""
        self.weights[:, self._downs_end :] = 0
        self.squares.zero_()
        self.refresh()

    def refresh(self) -> None:
        self._cast.copy_(self.weights)

    def step(self, rows: int, lr: float, beta2: float, keep: float, step: int) -> None:
        """Update the first `rows`, from the last backward pass through each."""
        flat = self.weights, self.squares, self._gradients, self._cast
        if rows:
            self._rmsprop(*(tensor[:rows] for tensor in flat), lr, beta2, keep, step)

    def apply(self, name: str, visit: int, z: Tensor) -> Tensor:
        rows = slice(self.first_row, self.first_row + len(z))
        factors = [factor[name, visit][rows] for factor in (self.down, self.up, self._d_down, self._d_up)]
        # The model's weights are frozen, so nothing before the first adapter asks for a backward pass.
        return _LowRank.apply(z if z.requires_grad else z.detach().requires_grad_(), factors, self.scale)

    def _attach(self, model: LanguageModel) -> dict[Place, tuple[int, int]]:
        """Returns each adapter's inputs and outputs."""
        tokens, width = model.embed.weight.shape
        places = {(HEAD, 0): (width, tokens)}
        model.register_forward_pre_hook(lambda *_: self._visits.clear())
        for index, layer in enumerate(model.layers):
            sizes = {}
            for name, matrix in layer.mixer.named_modules():
                if isinstance(matrix, Matrix) and matrix is not layer.mixer.out:
                    sizes[f"{index}.{name}"] = matrix.in_features, matrix.out_features
                    matrix.register_forward_hook(partial(self._beside_matrix, f"{index}.{name}"))
            sizes |= dict.fromkeys([f"{index}.mixer", f"{index}.mlp"], (width, width))
            layer.mixer.register_forward_pre_hook(self._remember_input)
            layer.mixer.out.register_forward_hook(partial(self._beside_mixer, f"{index}.mixer"))
            layer.mlp.register_forward_hook(partial(self._beside_mlp, f"{index}.mlp"))
            places |= {(name, visit): sizes[name] for name in sizes for visit in range(model.visits.count(index))}
        return places

    def _next(self, name: str, z: Tensor) -> Tensor:
        self._visits[name] += 1
        return self.apply(name, self._visits[name] - 1, z)

    def _remember_input(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self._mixer_input = inputs[0]

    def _beside_matrix(self, name: str, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return output + self._next(name, inputs[0])

    def _beside_mixer(self, name: str, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return torch.addcmul(output, inputs[1].to(output.dtype), self._next(name, self._mixer_input))

    def _beside_mlp(self, name: str, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return torch.addcmul(output, inputs[1].to(output.dtype), self._next(name, inputs[0]))


class _LowRank(torch.autograd.Function):
    """Writes the gradients of A and B straight into their places: autograd would copy them three times."""

    @staticmethod
    def forward(ctx: Any, z: Tensor, factors: list[Tensor], scale: float) -> Tensor:
        down, up, *_ = ctx.factors = factors
        narrow = z @ down.mT * scale
        ctx.save_for_backward(z, narrow)
        ctx.scale = scale
        return narrow @ up.mT

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, None, None]:
        (z, narrow), (down, up, d_down, d_up) = ctx.saved_tensors, ctx.factors
        d_narrow = d_y @ up * ctx.scale
        torch.bmm(d_y.mT, narrow, out=d_up)
        torch.bmm(d_narrow.mT, z, out=d_down)
        return d_narrow @ down, None, None
