"""Adapted layers, compiled one at a time for any number of rows and tokens.

Nearly every step of LoRA TTT has a shape of its own. Layers of one kind share a graph, so a model compiles to two or
three small ones, however deep it is.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pgolf.model.attention import AttentionMixer
from pgolf.model.inlet import Segments
from pgolf.model.language_model import LanguageModel
from pgolf.model.layer import Layer, add_skip
from pgolf.scoring.adapters import Adapters, Beside, Group, run_layer

SMALLEST = 2  # rows, and tokens: the compiler would give a size of 1 graphs of its own
_GRAPHS = 256  # that one process may compile, over all the models of a sweep


def can_compile(model: LanguageModel) -> bool:
    """Other mixers' kernels may compile anew for each length."""
    return all(type(layer.mixer) is AttentionMixer for layer in model.layers)


def compile_layers(model: LanguageModel, adapters: Adapters, backend: Any = "inductor") -> None:
    """From now on `model` must be given a span and no state, with gradients enabled. It hands on no state."""
    compiled = partial(torch.compile, backend=backend, fullgraph=True, dynamic=False)
    for layer in model.layers:
        layer.gain = model.embed.weight.new_tensor(layer.gain, dtype=torch.float32)  # a number would be compiled in
    adapters.run_layer = partial(_layer_of_any_size, compiled(_stateless_layer))
    model.add_skip = partial(_skip_of_any_size, compiled(add_skip))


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
    second: Tensor | None,
    embedded: Tensor,
    segments: Segments,
    *rest: Any,
) -> tuple:
    if not x.requires_grad:  # in the first layer, which would otherwise need a graph of its own
        x = x.detach().requires_grad_()
    torch._dynamo.maybe_mark_dynamic(flat, 0)
    _let_vary(x, second, embedded, segments.reach)
    with torch._dynamo.config.patch(recompile_limit=_GRAPHS):
        return compiled(layer, beside, groups, flat, x, second, embedded, segments, *rest)


def _skip_of_any_size(compiled: Callable[..., Tensor], x: Tensor, encoded: Tensor, *rest: Tensor | None) -> Tensor:
    _let_vary(x, encoded)
    with torch._dynamo.config.patch(recompile_limit=_GRAPHS):
        return compiled(x, encoded, *rest)


def _let_vary(*tensors: Tensor | None) -> None:
    """In rows and in tokens."""
    for tensor in tensors:
        if tensor is not None:
            torch._dynamo.maybe_mark_dynamic(tensor, (0, 1))
