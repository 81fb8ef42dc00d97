"""What the model asks of its components: the embedding, the mixers, the MLPs and the head.

Each is a settings class, whose `build` makes a module. `build` also runs on the `meta` device, so it must not read a
tensor's values. Activations may be bfloat16: `nn.Linear` and `nn.Embedding` are cast to match, and other parameters
stay float32.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import torch.nn.functional as F
from torch import Tensor, nn

from pgolf.errors import require
from pgolf.model.roles import Role as Role
from pgolf.model.roles import with_role as with_role
from pgolf.settings import Between, Settings
from pgolf.system.runtime import Runtime

Size = Annotated[int, Between(1, 1 << 20)]
LayerState = Any  # a NamedTuple of tensors that start with the batch axis, or None before the first token
State = tuple[LayerState, ...]


class Part(nn.Module):
    def select_kernels(self, runtime: Runtime) -> dict[str, str]:
        """Choose back ends, and return their names for the log."""
        return {}


class Stateful(Part):
    """Reading a text in two pieces, with the state handed on, must equal reading it whole."""

    def sampling_state(self, batch: int, length: int) -> LayerState:
        """A state before the first token, whose shapes stay as they are for `length` single steps."""
        raise NotImplementedError(f"{type(self).__name__} cannot sample; calibrate on training text instead")

    def recent(self, state: LayerState, tokens: int) -> LayerState:
        """`state` without what it holds on single tokens before the last `tokens`. A summary stays whole."""
        return state


class Mixer(Stateful):
    """Moves information from earlier positions to later ones: `forward(x, segments, state)` returns `(y, state)`.

    `x` is (batch, time, width), and normalised. `segments` says how far back each token may see, or is None.
    """

    out: Any  # a module from y back to the model's width, which the layer applies. Without one, y has that width
    value_width: int | None = None  # if set, `forward` takes value embeddings of this width as a fourth argument


class MLP(Part):
    """Works on each position alone: `forward(x)` returns the shape of `x`, (batch, time, width), which is normalised.

    Any `nn.Module` will do. This class is for one that has kernels to choose, or that folds the layer's scale.
    """

    folds_scale = False  # if so it is called as `forward(x, scale)`, and multiplies its output by `scale` (width,)
    # A kernel of (x, y, gain, scale) for x + y + forward(rms_norm(x + y, gain), scale), which bypasses hooks.
    fused_residual: Callable[..., Tensor] | None = None


class Embedding(Stateful):
    """Makes the first layer's input: `forward(tokens, embedded, starts, state)` returns `(embedded, state)`.

    `tokens` is (batch, time), and `embedded` (batch, time, width) has their rows of the model's token table. Where
    `starts` (batch, time) is true, a document begins that must not see earlier tokens. The model normalises the result.
    One that looks at no earlier token returns the state None.
    """

    def sampling_state(self, batch: int, length: int) -> LayerState:
        """As a mixer's. One that has a state must write it."""
        return None


class Head(Part):
    """`forward(hidden, table)` turns `hidden` (..., width) into logits (..., vocab_size), which the model then caps.

    `table` is the token table's weight, (vocab_size, rank), for a head that is tied to it.
    """

    def factors(self, hidden: Tensor, table: Tensor) -> tuple[Tensor, Tensor] | None:
        """Optional: `x` and `weight` such that the logits are `x @ weight.T`. The loss then has a fused kernel."""
        return None


@dataclass(frozen=True)
class PartSettings(Settings, ABC):
    component: ClassVar[str]  # the name of its YAML file, which is what checkpoints store


@dataclass(frozen=True)
class MixerSettings(PartSettings):
    recurrent: ClassVar[bool]  # whether its state is a summary of all earlier tokens, whatever their documents

    @abstractmethod
    def build(self, width: int) -> Mixer: ...


@dataclass(frozen=True)
class MLPSettings(PartSettings):
    @abstractmethod
    def build(self, width: int) -> nn.Module: ...


@dataclass(frozen=True)
class EmbeddingSettings(PartSettings):
    @abstractmethod
    def build(self, width: int, vocab_size: int) -> Embedding: ...


@dataclass(frozen=True)
class HeadSettings(PartSettings):
    @abstractmethod
    def build(self, width: int, vocab_size: int, rank: int) -> Head:
        """`rank` is the token table's width: the model's, unless the embedding is factorised."""


def built(kind: type[nn.Module], settings: Any, *sizes: int) -> Any:
    module = settings.build(*sizes)
    wanted, found = kind.__name__, type(module).__name__
    require(isinstance(module, kind), f"{type(settings).__name__}.build returned {found}, which is no {wanted}")
    return module


class Matrix(nn.Linear):
    """An `nn.Linear` without a bias, which starts as `model.init` says, or at `zero`.

    `named_rows` are ranges that a recipe may single out.
    """

    folds_scale = True

    def __init__(self, inputs: int, outputs: int, zero: bool = False, named_rows: dict[str, range] | None = None):
        super().__init__(inputs, outputs, bias=False)
        self.named_rows = named_rows or {}
        self.starts_at_zero = zero

    def forward(self, x: Tensor, scale: Tensor | None = None) -> Tensor:
        return F.linear(x, self.scaled(scale))

    def scaled(self, scale: Tensor | None) -> Tensor:
        """Scaling each output here, in the weight, spares a pass over the activations and keeping them for it."""
        return self.weight if scale is None else (scale[:, None] * self.weight).to(self.weight.dtype)


def is_shipped(settings: PartSettings) -> bool:
    return type(settings).__module__.startswith("pgolf.")


def scaled_output(module: nn.Module, x: Tensor, scale: Tensor) -> Tensor:
    if getattr(module, "folds_scale", False):
        return module(x, scale)
    return module(x) * scale.to(x.dtype)


def map_state(function: Callable[..., Any], *states: State) -> State:
    """Apply `function` to the corresponding tensors of states that have the same structure."""
    return tuple(
        None if layers[0] is None else type(layers[0])(*map(function, *layers)) for layers in zip(*states, strict=True)
    )
