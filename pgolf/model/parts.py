"""What the model asks of a mixer, and the small pieces that mixers share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import torch.nn.functional as F
from torch import Tensor, nn

from pgolf.settings import Between, Settings
from pgolf.system.runtime import Runtime

Size = Annotated[int, Between(1, 1 << 20)]
LayerState = Any  # a NamedTuple of tensors that start with the batch axis, or None before the first token
State = tuple[LayerState, ...]


class Mixer(nn.Module):
    """Moves information from earlier positions to later ones: (x, segments, state) → (y, state)."""

    out: "Matrix"  # from y back to the model's width; the layer applies it

    def select_kernels(self, runtime: Runtime) -> dict[str, str]:
        """Choose back ends, and return their names for the log."""
        return {}

    def sampling_state(self, batch: int, length: int) -> LayerState:
        """A state before the first token, whose shapes stay as they are for `length` single steps."""
        raise NotImplementedError(f"{type(self).__name__} cannot sample; calibrate on training text instead")

    def recent(self, state: LayerState, tokens: int) -> LayerState:
        """`state` without what it holds on single tokens before the last `tokens`. A summary stays whole."""
        return state


@dataclass(frozen=True)
class MixerSettings(Settings, ABC):
    component: ClassVar[str]  # the name of its YAML file in mixer/
    recurrent: ClassVar[bool]  # whether its state is a summary of all earlier tokens, whatever their documents

    @abstractmethod
    def build(self, width: int) -> Mixer: ...


class Matrix(nn.Linear):
    """A weight that Muon trains and recipes quantize. `named_rows` are ranges that a recipe may single out."""

    def __init__(self, inputs: int, outputs: int, zero: bool = False, named_rows: dict[str, range] | None = None):
        super().__init__(inputs, outputs, bias=False)
        self.named_rows = named_rows or {}
        self.starts_at_zero = zero

    def forward(self, x: Tensor, scale: Tensor | None = None) -> Tensor:
        return F.linear(x, self.scaled(scale))

    def scaled(self, scale: Tensor | None) -> Tensor:
        """Scaling each output here, in the weight, spares a pass over the activations and keeping them for it."""
        return self.weight if scale is None else (scale[:, None] * self.weight).to(self.weight.dtype)


def map_state(function: Callable[..., Any], *states: State) -> State:
    """Apply `function` to the corresponding tensors of states that have the same structure."""
    return tuple(
        None if layers[0] is None else type(layers[0])(*map(function, *layers)) for layers in zip(*states, strict=True)
    )
