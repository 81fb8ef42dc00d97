"""The `train` component: the size of a step, when the run ends, and what changes on the way."""

import math
from dataclasses import dataclass
from typing import Annotated

from pgolf.errors import require
from pgolf.settings import Between, Count, Decay, Natural, Positive, Settings, Share

Bits = Annotated[int, Between(2, 8)]
Window = Annotated[int, Between(1, 1 << 20)]

# When a step is launched, the one before it may have only just begun on the GPU. Half a step more is for jitter.
_STEPS_IN_HAND = 2.5


@dataclass(frozen=True)
class Schedule(Settings):
    window: Window
    batch_tokens: Count
    micro_batch_tokens: Count
    steps: Natural | None
    seconds: Positive | None
    warmdown_steps: Natural | None
    warmdown_share: Share
    min_rate: Share
    loop_from: Share
    ema_decay: Decay | None
    qat_below: Share
    qat_bits: Bits
    qat_embedding_bits: Bits
    tbptt: bool
    log_every: Count
    save_seconds: Positive | None

    def check(self) -> None:
        require(self.steps is not None or self.seconds is not None, "set steps or seconds, or the run never ends")

    def rows(self, ranks: int) -> int:
        """Windows in a step, if the batch can be cut into them and divided among the ranks."""
        rows, spare = divmod(self.batch_tokens, self.window)
        require(not spare, f"train.batch_tokens={self.batch_tokens} is not a multiple of train.window={self.window}")
        require(self.micro_batch_tokens >= self.window, f"train.micro_batch_tokens must be at least {self.window}")
        require(
            rows >= ranks, f"train.batch_tokens={self.batch_tokens} makes {rows} windows, too few for {ranks} ranks"
        )
        return rows

    def steps_left(self, step: int, elapsed: float) -> float:
        """Steps still to take, this one included. Whichever of the count and the clock is nearer ends the run."""
        left = math.inf if self.steps is None else self.steps - step
        if self.seconds is not None and step > 0 and elapsed > 0:
            left = min(left, (self.seconds - elapsed) / (elapsed / step) - _STEPS_IN_HAND + 1)
        return left

    def lr_scale(self, step: int, left: float) -> float:
        """The multiplier of every learning rate: 1, then falling linearly towards 0, as far as `min_rate`."""
        if math.isinf(left):
            return 1.0
        warmdown = self.warmdown_share * (step + left)
        if self.warmdown_steps is not None:
            warmdown = min(warmdown, self.warmdown_steps)
        return max(left / max(left, warmdown), self.min_rate)
