"""The attention mixer: grouped heads, normalised queries and keys, rotary positions."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pgolf.errors import require
from pgolf.kernels.attention import causal_attention, masked_attention
from pgolf.kernels.norm import normalise
from pgolf.kernels.rotary import rotate, rotation
from pgolf.model.parts import Matrix, Mixer, MixerSettings, Size
from pgolf.settings import Positive


@dataclass(frozen=True)
class Attention(MixerSettings):
    component = "attention"

    heads: Size
    kv_heads: Size
    rope_base: Positive
    query_gain: float
    value_silu: bool

    def check(self) -> None:
        require(self.heads % self.kv_heads == 0, f"kv_heads={self.kv_heads} must divide heads={self.heads}")

    def build(self, width: int) -> "AttentionMixer":
        require(width % (2 * self.heads) == 0, f"attention: width={width} must be a multiple of 2 × {self.heads} heads")
        return AttentionMixer(width, self)


class KeyValues(NamedTuple):
    """The keys and values so far, each (batch, kv_heads, time, channels)."""

    keys: Tensor
    values: Tensor

    @property
    def position(self) -> int:
        return self.keys.shape[2]

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, "KeyValues"]:
        longer = KeyValues(torch.cat([self.keys, key], 2), torch.cat([self.values, value], 2))
        return causal_attention(query, *longer), longer


class KeyValueSlots(NamedTuple):
    """The same with room set aside, filled in place a token at a time: a CUDA graph needs shapes that stay put."""

    keys: Tensor
    values: Tensor
    filled: Tensor  # (batch,), all equal

    @property
    def position(self) -> Tensor:
        return self.filled[:1]

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, "KeyValueSlots"]:
        self.keys.index_copy_(2, self.position, key)
        self.values.index_copy_(2, self.position, value)
        visible = torch.arange(self.keys.shape[2], device=key.device) <= self.position[:, None]
        return masked_attention(query, self.keys, self.values, visible), self._replace(filled=self.filled + 1)


class AttentionMixer(Mixer):
    recurrent = False

    def __init__(self, width: int, settings: Attention) -> None:
        super().__init__()
        self.settings = settings
        self.head_size = width // settings.heads
        self.query = Matrix(width, width)
        self.key = Matrix(width, settings.kv_heads * self.head_size)
        self.value = Matrix(width, settings.kv_heads * self.head_size)
        self.out = Matrix(width, width, zero=True)
        self.query_gain = nn.Parameter(torch.full([settings.heads], float(settings.query_gain)))

    def forward(self, x: Tensor, state: KeyValues | KeyValueSlots | None) -> tuple[Tensor, KeyValues | KeyValueSlots]:
        query, key, value = (m(x).unflatten(-1, (-1, self.head_size)) for m in (self.query, self.key, self.value))
        if self.settings.value_silu:
            value = F.silu(value)
        positions = torch.arange(x.shape[1], device=x.device) + (0 if state is None else state.position)
        table = rotation(positions, self.head_size, self.head_size, float(self.settings.rope_base))
        query = (rotate(normalise(query), table) * self.query_gain[:, None]).to(x.dtype)
        key = rotate(normalise(key), table).to(x.dtype)
        query, key, value = (t.transpose(1, 2) for t in (query, key, value))
        if state is None:
            y, state = causal_attention(query, key, value), KeyValues(key, value)
        else:
            y, state = state.attend(query, key, value)
        return y.transpose(1, 2).flatten(2), state

    def sampling_state(self, batch: int, length: int) -> KeyValueSlots:
        keys = self.key.weight.new_zeros(batch, self.settings.kv_heads, length, self.head_size)
        return KeyValueSlots(keys, torch.zeros_like(keys), keys.new_zeros(batch, dtype=torch.int64))
