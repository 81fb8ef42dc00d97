"""The `model` component: the settings of the one language model."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pgolf.errors import require
from pgolf.model.documents import GATE_CHANNELS
from pgolf.model.mlp import SquaredRelu
from pgolf.model.parts import EmbeddingSettings, HeadSettings, MixerSettings, MLPSettings, PartSettings, Size
from pgolf.settings import Between, Natural, Positive, Settings, Share, added

MAX_VISITS = 256


@dataclass(frozen=True)
class Architecture(Settings):
    """Optional parts default to off, so that files stored before one was added mean what they always did."""

    vocab_size: Annotated[int, Between(2, 1 << 16)] | None  # None: the tokenizer's
    width: Size
    layers: str  # a letter for each layer, naming its mixer
    mixers: dict[str, MixerSettings]
    mlp_expand: Positive
    mlp_slope: Share
    skips: Natural | None  # how many U-Net skips are used, innermost first; None: all
    softcap: Positive
    embedding_std: Positive
    init: Literal["orthogonal", "uniform", "normal"] = "orthogonal"
    bos: Natural = 1
    segment: Size | None = None  # attention stays inside a document, which is cut every so many tokens
    smear: bool = False
    depth_scale: bool = False  # layer i's normalised inputs are divided by √(i + 1)
    gated_skips: bool = False
    loop: list[Natural] | None = None  # the first and last of the layers that run several times
    loop_passes: Annotated[int, Between(1, MAX_VISITS)] = 3
    lanes_from: Natural | None = None  # from this layer on, mixer and MLP run side by side on two residual streams
    embedding: EmbeddingSettings | None = added(None)  # None: the token table alone
    embedding_rank: Size | None = added(None)  # the token table's width, if it is factorised
    head: HeadSettings | None = added(None)  # None: tied to the token table
    mlp: MLPSettings | None = added(None)  # None: the squared ReLU of mlp_expand and mlp_slope
    mlps: dict[str, MLPSettings] = added({})  # for the layers of these letters, in place of `mlp`
    untie_mlps: bool = added(False)  # each repeat visit to a looped layer has an MLP of its own
    value_layers: list[Natural] = added([])  # those that add value embeddings
    value_rank: Size = added(128)
    ternary: Size | None = added(None)  # the layers' matrices are rounded to three levels, in groups of this size
    sub_norm: bool = added(False)  # the inputs of each mixer's `out` and each MLP's `down` are normalised

    def check(self) -> None:
        count = len(self.layers)
        for _, part in self.parts():
            require(hasattr(part, "component"), f"{type(part).__name__} needs `component`, the name of its YAML file")
        for mixer in self.mixers.values():
            stated = self.segment is None or hasattr(mixer, "recurrent")
            require(stated, f"{type(mixer).__name__} needs `recurrent`: whether its state runs on through BOS")
        require(set(self.mlps) <= set(self.layers), f"mlps may only have the letters of layers={self.layers}")
        require(self.loop or not self.untie_mlps, "untie_mlps needs a loop, as in model.loop=[1,1]")
        once_each = sorted(self.value_layers) == sorted(set(self.value_layers) & set(range(count)))
        require(once_each, f"value_layers={self.value_layers} must be different ones of the layers 0 to {count - 1}")
        require(set(self.layers) <= set(self.mixers), f"layers={self.layers} may only use {', '.join(self.mixers)}")
        require(self.mlp_expand * self.width >= 1, "mlp_expand × width must be at least 1")
        require(not self.smear or self.width >= GATE_CHANNELS, f"smear needs a width of at least {GATE_CHANNELS}")
        require((self.lanes_from or 0) < max(count, 1), f"lanes_from={self.lanes_from}, but there are {count} layers")
        if self.loop is not None:
            ordered = len(self.loop) == 2 and self.loop[0] <= self.loop[1] < count
            require(ordered, f"loop must be [first, last] of the layers 0 to {count - 1}")
        require(0 < len(self.visits()) <= MAX_VISITS, f"layers and loop must come to 1 to {MAX_VISITS} visits")
        require(
            self.segment is None or not any(self.mixers[letter].recurrent for letter in self.layers),
            "segment cannot isolate documents in a model with recurrent layers, whose state runs on through BOS",
        )

    def parts(self) -> list[tuple[str, PartSettings]]:
        """The components that it names, each with the folder of its YAML file."""
        groups: dict[str, list] = {
            "mixer": list(self.mixers.values()),
            "model/mlp": [self.mlp, *self.mlps.values()],
            "model/embedding": [self.embedding],
            "model/head": [self.head],
        }
        return [(group, part) for group, parts in groups.items() for part in parts if part is not None]

    def mlp_of(self, letter: str) -> MLPSettings:
        return self.mlps.get(letter, self.mlp or SquaredRelu(self.mlp_expand, self.mlp_slope, self.sub_norm))

    def gain(self, layer: int) -> float:
        """Of that layer's normalised inputs."""
        return (layer + 1) ** -0.5 if self.depth_scale else 1.0

    def visits(self, looping: bool = True) -> list[int]:
        """The layers, in the order that they run."""
        layers = list(range(len(self.layers)))
        if not (looping and self.loop):
            return layers
        first, end = self.loop[0], self.loop[1] + 1
        return layers[:first] + layers[first:end] * self.loop_passes + layers[end:]
