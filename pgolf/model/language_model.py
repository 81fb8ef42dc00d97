"""The model: an embedding, layers joined by U-Net skips, and the same embedding as a capped head."""

import copy
from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor, nn

from pgolf.errors import require
from pgolf.kernels.loss import cap, load_loss, plain_loss
from pgolf.kernels.mlp import FusedMLP, load_mlp, squared_leaky_relu
from pgolf.kernels.norm import normalise
from pgolf.model.parts import LayerState, Matrix, Mixer, MixerSettings, Size, State
from pgolf.runtime import Runtime
from pgolf.settings import Between, Natural, Positive, Settings, Share

EMBEDDING = "embed"
MAX_LAYERS = 256


@dataclass(frozen=True)
class Architecture(Settings):
    vocab_size: Annotated[int, Between(2, 1 << 16)] | None  # None: the tokenizer's
    width: Size
    layers: str  # a letter for each layer, naming its mixer
    mixers: dict[str, MixerSettings]
    mlp_expand: Positive
    mlp_slope: Share
    skips: Natural | None  # how many U-Net skips are used, innermost first; None: all
    softcap: Positive
    embedding_std: Positive

    def check(self) -> None:
        require(0 < len(self.layers) <= MAX_LAYERS, f"layers must have 1 to {MAX_LAYERS} letters")
        require(set(self.layers) <= set(self.mixers), f"layers={self.layers} may only use {', '.join(self.mixers)}")
        require(self.mlp_expand * self.width >= 1, "mlp_expand × width must be at least 1")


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
    def __init__(self, architecture: Architecture, letter: str) -> None:
        super().__init__()
        width = architecture.width
        self.mix = nn.Parameter(torch.stack([torch.ones(width), torch.zeros(width)]))
        self.mixer = architecture.mixers[letter].build(width)
        self.mixer_scale = nn.Parameter(torch.ones(width))
        self.mlp = MLP(width, round(architecture.mlp_expand * width), architecture.mlp_slope)
        self.mlp_scale = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor, embedded: Tensor, state: LayerState) -> tuple[Tensor, LayerState]:
        keep, inject = self.mix.to(x.dtype)
        x = torch.addcmul(keep * x, inject, embedded)
        mixed, state = self.mixer(normalise(x), state)
        x = x + self.mixer.out(mixed, self.mixer_scale)
        return x + self.mlp(normalise(x), self.mlp_scale), state


class LanguageModel(nn.Module):
    """Activations take the dtype of the matrices. As built and stored, everything is float32."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        assert architecture.vocab_size is not None
        self.architecture = architecture
        self.embed = nn.Embedding(architecture.vocab_size, architecture.width)
        nn.init.normal_(self.embed.weight, std=architecture.embedding_std)
        self.layers = nn.ModuleList(Layer(architecture, letter) for letter in architecture.layers)
        self.skip_weights = nn.Parameter(torch.ones(len(architecture.layers) // 2, architecture.width))
        self.head: nn.Parameter | None = None  # a working copy's own head, where it must differ from the embedding
        self.loss = plain_loss

    def forward(self, tokens: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        """Tokens (batch, time) to the head's input (batch, time, width), and the state after the last of them."""
        x = embedded = normalise(self.embed(tokens))
        encoders, skips = len(self.skip_weights), self.architecture.skips
        stack: list[Tensor] = []
        after = []
        for index, layer in enumerate(self.layers):
            if index >= encoders and stack and (skips is None or index - encoders < skips):
                x = torch.addcmul(x, self.skip_weights[index - encoders].to(x.dtype), stack.pop())
            x, layer_state = layer(x, embedded, None if state is None else state[index])
            after.append(layer_state)
            if index < encoders:
                stack.append(x)
        return normalise(x), tuple(after)

    def logits(self, hidden: Tensor) -> Tensor:
        return cap((hidden @ self._head.T).float(), self.architecture.softcap)

    def nats(self, hidden: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        """The loss of each target, in float32."""
        flat = self.loss(hidden.flatten(0, -2), self._head, targets.flatten(), self.architecture.softcap, temperature)
        return flat.view(targets.shape)

    @property
    def _head(self) -> Tensor:
        return self.embed.weight if self.head is None else self.head

    @property
    def mixers(self) -> list[Mixer]:
        return [module for module in self.modules() if isinstance(module, Mixer)]

    def matrices(self) -> dict[str, Matrix | nn.Embedding]:
        return {name: module for name, module in self.named_modules() if isinstance(module, Matrix | nn.Embedding)}

    def recurrent_part(self, state: State) -> State:
        """`state` without the keys and values of attention."""
        return tuple(part if mixer.recurrent else None for mixer, part in zip(self.mixers, state, strict=True))

    def for_runtime(self, runtime: Runtime, observable: bool = False) -> "LanguageModel":
        """A copy on the runtime's device, with its dtype and kernels.

        An `observable` copy calls every Matrix as a module, so that hooks see its inputs and outputs.
        """
        model = copy.deepcopy(self).to(runtime.torch_device)
        for matrix in model.matrices().values():
            matrix.to(runtime.dtype)
        model._select_kernels(runtime, observable)
        return model

    def kernel_names(self, runtime: Runtime) -> dict[str, str]:
        """The back ends that a copy for this runtime would use. One that cannot load is an error."""
        with torch.device("meta"):
            scratch = LanguageModel(self.architecture)
        return scratch._select_kernels(runtime, observable=False)

    def _select_kernels(self, runtime: Runtime, observable: bool) -> dict[str, str]:
        names = {operation: name for mixer in self.mixers for operation, name in mixer.select_kernels(runtime).items()}
        for mlp in self.modules():
            if isinstance(mlp, MLP) and not observable:
                mlp.fused = load_mlp(mlp.up.weight.shape, runtime.dtype, runtime.torch_device)
                names["mlp"] = "triton" if mlp.fused else "plain"
        names["loss"], self.loss = load_loss(runtime.torch_device)
        return names
