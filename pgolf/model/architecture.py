"""The `model` component: the settings of the one language model."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pgolf.errors import require
from pgolf.model.documents import GATE_CHANNELS
from pgolf.model.parts import MixerSettings, Size
from pgolf.settings import Between, Natural, Positive, Settings, Share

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
    init: Literal["orthogonal", "uniform"] = "orthogonal"
    bos: Natural = 1
    segment: Size | None = None  # attention stays inside a document, which is cut every so many tokens
    smear: bool = False
    depth_scale: bool = False  # layer i's normalised inputs are divided by √(i + 1)
    gated_skips: bool = False
    loop: list[Natural] | None = None  # the first and last of the layers that run several times
    loop_passes: Annotated[int, Between(1, MAX_VISITS)] = 3
    lanes_from: Natural | None = None  # from this layer on, mixer and MLP run side by side on two residual streams

    def check(self) -> None:
        count = len(self.layers)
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

    def visits(self, looping: bool = True) -> list[int]:
        """The layers, in the order that they run."""
        layers = list(range(len(self.layers)))
        if not (looping and self.loop):
            return layers
        first, end = self.loop[0], self.loop[1] + 1
        return layers[:first] + layers[first:end] * self.loop_passes + layers[end:]
