"""Adapted layers, compiled one at a time for any number of rows and tokens.

Nearly every step of LoRA TTT has a shape of its own. Layers of one kind share a graph, so a model compiles to a few
small ones, however deep it is.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pgolf.model.attention import AttentionMixer
from pgolf.model.documents import Segments
from pgolf.model.language_model import LanguageModel
from pgolf.model.layer import Layer
from pgolf.model.parts import State, is_shipped
from pgolf.ttt.adapters import Adapters, Beside, Group, run_layer
from pgolf.ttt.replay import Forward, as_graphs

# Below these the compiler would make new graphs: it singles out a size of 1, and lengths under the gates' 12 channels.
_FEWEST_ROWS, _FEWEST_TOKENS = 2, 16
_GRAPHS = 256  # that one process may compile, over all the models of a sweep
_GRAIN = 3072  # tokens, at least, between the shapes that are recorded
_LAUNCH_BOUND = 65_536  # tokens: an H100 computes fewer in less time than Python takes to launch their kernels

Shape = tuple[int, int]  # rows and tokens


def only_attends(model: LanguageModel) -> bool:
    """Other mixers' kernels may compile anew for each length, or wait for the host. So may any plug-in."""
    shipped = all(is_shipped(part) for group, part in model.architecture.parts() if group != "mixer")
    return shipped and all(type(layer.mixer) is AttentionMixer for layer in model.layers)


def small_shapes(largest: Shape, chunk: int) -> list[Shape]:
    """Those worth recording, smallest first: all rows of a batch as it starts, and its last few at full length."""
    rows, span = largest
    more_tokens, more_rows = chunk * math.ceil(_GRAIN / (rows * chunk)), math.ceil(_GRAIN / span)
    shapes = {(rows, length) for length in range(more_tokens, span, more_tokens)}
    shapes |= {(count, span) for count in (*range(more_rows, rows, more_rows), rows)}
    return sorted({_not_too_small(*shape) for shape in shapes if math.prod(shape) <= _LAUNCH_BOUND}, key=math.prod)


class CompiledLayers:
    """Takes `model` over, and reads batches of up to the shape `largest` with it, each from no state.

    A batch that fits one of `recorded` is padded to it, and replayed as CUDA graphs.
    """

    def __init__(self, model: LanguageModel, adapters: Adapters, largest: Shape, recorded: list[Shape]) -> None:
        self.model, self.adapters, self.recorded = model, adapters, recorded
        self.largest, self.span = _not_too_small(*largest), largest[1]
        self.passes: dict[Shape, tuple[Tensor, Forward]] = {}
        self.pool, self.started = torch.cuda.graph_pool_handle() if recorded else None, False
        model.share_graphs()
        adapters.run_layer = partial(_layer_of_any_size, torch.compile(_stateless_layer, fullgraph=True, dynamic=False))

    def __call__(self, tokens: Tensor) -> Tensor:
        """The head's input. It holds until the next call."""
        self._start()
        rows, length = tokens.shape
        fitting = [shape for shape in self.recorded if rows <= shape[0] and length <= shape[1]]
        if fitting and self.adapters.first_row == 0:
            fixed, replay = self._recording(fitting[0])
            fixed[:rows, :length] = tokens
            hidden = replay()[0]
        else:
            more_rows, longer = _not_too_small(rows, length)
            hidden = self._forward(F.pad(tokens, (0, longer - length, 0, more_rows - rows)))[0]
        hidden = hidden if torch.is_grad_enabled() else hidden.detach()
        return hidden if hidden.shape[:2] == tokens.shape else hidden[:rows, :length]

    def warm_up(self) -> None:
        self._start()
        for shape in reversed(self.recorded):
            self._recording(shape)
        self.set_memory_aside()

    def set_memory_aside(self) -> None:
        """In blocks that serve every shape. Each step of a growing context would otherwise take new ones."""
        torch.cuda.empty_cache()
        self._rehearse(self.largest)

    def _start(self) -> None:
        """The largest shapes go first: the compiler tunes for the first, and later graphs reuse the first's memory."""
        if self.started:
            return
        self._rehearse(self.largest)
        self._rehearse((_FEWEST_ROWS, _FEWEST_TOKENS + 1))  # Triton compiles for multiples of 16, and for the rest
        if self.recorded:
            self._recording(self.recorded[-1])
        self.started = True

    @torch.enable_grad()
    def _rehearse(self, shape: Shape) -> None:
        self.adapters.first_row = 0
        self._forward(self._random_tokens(shape))[0].sum().backward()

    @torch.enable_grad()
    def _recording(self, shape: Shape) -> tuple[Tensor, Forward]:
        if shape not in self.passes:
            tokens = self._random_tokens(shape)
            self.passes[shape] = tokens, as_graphs(partial(self._forward, tokens), self.pool)
        return self.passes[shape]

    @torch.enable_grad()  # even for a chunk that teaches nothing, which would otherwise need graphs of its own
    def _forward(self, tokens: Tensor) -> tuple[Tensor, State]:
        return self.model(tokens, None, self.span)

    def _random_tokens(self, shape: Shape) -> Tensor:
        embedding = self.model.embed.weight
        return torch.randint(len(embedding), shape, generator=torch.Generator().manual_seed(0)).to(embedding.device)


def _not_too_small(rows: int, tokens: int) -> Shape:
    return max(_FEWEST_ROWS, rows), max(_FEWEST_TOKENS, tokens)


def _stateless_layer(*inputs: Any) -> tuple[Tensor, Tensor | None, None]:
    x, second, _ = run_layer(*inputs)
    return x, second, None


def _layer_of_any_size(
    compiled: Callable[..., tuple],
    layer: Layer,
    beside: Beside,
    groups: tuple[Group, ...],
    flat: Tensor,
    x: Tensor,
    normalised: Tensor,
    second: Tensor | None,
    segments: Segments,
    state: None,
    shares: Tensor | None,
    values: Tensor | None,
    which_mlp: int,
) -> tuple:
    if not x.requires_grad:  # in the first layer, which would otherwise need a graph of its own
        x, normalised = x.detach().requires_grad_(), normalised.detach().requires_grad_()
    torch._dynamo.maybe_mark_dynamic(flat, 0)
    _let_vary(x, normalised, second, segments.reach, values)
    with torch._dynamo.config.patch(recompile_limit=_GRAPHS):
        return compiled(layer, beside, groups, flat, x, normalised, second, segments, state, shares, values, which_mlp)


def _let_vary(*tensors: Tensor | None) -> None:
    """In rows and in tokens."""
    for tensor in tensors:
        if tensor is not None:
            torch._dynamo.maybe_mark_dynamic(tensor, (0, 1))
