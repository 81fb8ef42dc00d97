"""The `eval` components: what each target sees before it.

Positions count targets: at position p the model reads token p and predicts token p + 1.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import pairwise, zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from pgolf.errors import require
from pgolf.model.language_model import LanguageModel
from pgolf.model.parts import State
from pgolf.settings import Count, Decay, Positive, Settings


class Window(NamedTuple):
    """The model reads positions `start` to `end`, and those from `first` on are scored."""

    lane: int  # the windows of one lane run in order, on one rank, each from the state that the last handed on
    start: int
    first: int
    end: int


@dataclass(frozen=True)
class Context(Settings, ABC):
    window: Count
    temperature: Positive
    max_docs: Count | None
    batch: Count | None  # windows run at once; it changes speed and memory, not results

    @abstractmethod
    def plan(self, targets: int) -> list[Window]:
        """The windows, in scoring order."""

    def read(self, model: LanguageModel, tokens: Tensor, state: State | None) -> tuple[Tensor, State | None]:
        """The head's input for a batch of windows, padded on the right, and the state to hand on."""
        return model(tokens)[0], None


@dataclass(frozen=True)
class Windows(Context):
    """Consecutive, disjoint windows."""

    def plan(self, targets: int) -> list[Window]:
        return _slide(targets, self.window, self.window)


@dataclass(frozen=True)
class Sliding(Context):
    """Windows advanced by a stride. Each scores only its new targets."""

    stride: Count | None  # None: a sixteenth of the window

    def check(self) -> None:
        require(
            (self.stride or 1) <= self.window, f"stride={self.stride} would skip targets: windows are {self.window}"
        )

    def plan(self, targets: int) -> list[Window]:
        return _slide(targets, self.window, self.stride or max(1, self.window // 16))


@dataclass(frozen=True)
class StatefulOverlap(Context):
    """Attention sees the overlap again, and recurrent layers carry their state from window to window."""

    overlap: Decay  # as a share of the window
    lanes: Count  # stretches of the text that run side by side; each is warmed on one overlap

    @property
    def stride(self) -> int:
        return self.window - int(self.overlap * self.window)

    def plan(self, targets: int) -> list[Window]:
        windows = _slide(targets, self.window, self.stride)
        count = min(self.lanes, len(windows))
        bounds = pairwise(len(windows) * lane // count for lane in range(count + 1))
        lanes = [[window._replace(lane=lane) for window in windows[a:b]] for lane, (a, b) in enumerate(bounds)]
        return [window for abreast in zip_longest(*lanes) for window in abreast if window]

    def read(self, model: LanguageModel, tokens: Tensor, state: State | None) -> tuple[Tensor, State | None]:
        # The state to hand on is the one where the next window starts. That at the end would see the overlap twice.
        hidden, state = model(tokens[:, : self.stride], state)
        if tokens.shape[1] > self.stride:
            hidden = torch.cat([hidden, model(tokens[:, self.stride :], state)[0]], 1)
        return hidden, model.recurrent_part(state)


def _slide(targets: int, size: int, stride: int) -> list[Window]:
    """Every window is a lane of its own. The last may be short."""
    ends = [*range(size, targets, stride), targets]
    return [Window(index, index * stride, first, end) for index, (first, end) in enumerate(pairwise([0, *ends]))]
