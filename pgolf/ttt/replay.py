"""Short chunks on a KV cache, replayed as CUDA graphs. Launched one by one, their kernels leave a GPU idle."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pgolf.model.language_model import LanguageModel
from pgolf.model.parts import State, map_state

Forward = Callable[[], tuple[Tensor, State]]

_FEWEST_ROWS = 8  # fewer would be no faster


def as_graphs(forward: Forward, pool: Any = None) -> Forward:
    """`forward` and its backward pass must read and write the same memory every time. So do the results.

    Graphs may share a memory `pool` if the results of one are done with before another runs.
    """
    forward()[0].sum().backward()  # compiles and loads every kernel, which a graph cannot do
    forward_graph, backward_graph = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(forward_graph, pool, capture_error_mode="thread_local"):
        hidden, state = forward()
    d_hidden = torch.zeros_like(hidden)
    with torch.cuda.graph(backward_graph, forward_graph.pool(), capture_error_mode="thread_local"):
        hidden.backward(d_hidden)

    def backward(gradient: Tensor) -> None:
        d_hidden.copy_(gradient)
        backward_graph.replay()

    def replay() -> tuple[Tensor, State]:
        forward_graph.replay()
        leaf = hidden.detach().requires_grad_()
        leaf.register_hook(backward)
        return leaf, state

    return replay


class Replay:
    """Pads every batch to `length` tokens, a state of `span` tokens, and a power of two of rows: few shapes in all."""

    def __init__(
        self, model: LanguageModel, rows: int, length: int, span: int, record: Callable[[Forward], Forward] = as_graphs
    ) -> None:
        self.model, self.span, self.record = model, span, record
        self.tokens = model.embed.weight.new_zeros(rows, length, dtype=torch.int64)
        self.state = model.recent(model.sampling_state(rows, span), span)
        self.sizes = [1 << power for power in range((rows - 1).bit_length()) if 1 << power >= _FEWEST_ROWS] + [rows]
        self.passes: dict[int, Forward] = {}

    def __call__(self, tokens: Tensor, state: State | None) -> tuple[Tensor, State]:
        """The results hold until the next call."""
        count, length = tokens.shape
        rows = next(size for size in self.sizes if size >= count)
        self.tokens[:count, :length] = tokens
        state = state or self.model.recent(self.model.sampling_state(count, self.span), self.span)
        map_state(lambda fixed, given: _copy(fixed[:count], given), self.state, state)
        hidden, after = self._recording(rows)()
        return hidden[:count, :length], after

    def warm_up(self) -> None:
        for rows in self.sizes:
            self._recording(rows)

    @torch.enable_grad()
    def _recording(self, rows: int) -> Forward:
        if rows not in self.passes:
            self.passes[rows] = self.record(lambda: self._forward(rows))
        return self.passes[rows]

    def _forward(self, rows: int) -> tuple[Tensor, State]:
        hidden, after = self.model(self.tokens[:rows], map_state(lambda part: part[:rows], self.state), self.span)
        return hidden, self.model.recent(map_state(Tensor.detach, after), self.span)


def _copy(target: Tensor, source: Tensor) -> None:
    """A strided copy goes an element at a time, so wider elements go faster. The KV cache comes to gigabytes."""
    if target.dtype == source.dtype == torch.bfloat16 and target.shape[-1] % 4 == 0 and source.stride(-1) == 1:
        target, source = target.view(torch.int64), source.view(torch.int64)
    target.copy_(source)
