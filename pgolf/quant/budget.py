"""Finding the setting at which an artifact just fits its budget."""

from collections.abc import Callable, Sized
from typing import TypeVar

from pgolf.errors import require
from pgolf.system.progress import log

Packed = TypeVar("Packed", bound=Sized)

TOLERANCE = 0.001  # the share of the budget that may go unused
_ATTEMPTS = 60


def fit(
    attempt: Callable[[float], Packed], budget: int, finest: float, coarsest: float, guess: float, slope: float
) -> Packed:
    """The largest attempt within `budget`. Sizes fall from `finest` to `coarsest`, by about `slope` bytes a unit.

    Attempts are expensive and sizes nearly linear, so this is the secant method, kept inside what is known.
    """
    aim = budget * (1 - TOLERANCE / 2)
    over: tuple[float, int] | None = None  # the last setting, and size, on each side of the budget
    under: tuple[float, int] | None = None
    best: Packed | None = None
    setting, last = guess, None
    for _ in range(_ATTEMPTS):
        setting = min(max(setting, finest), coarsest)
        packed = attempt(setting)
        size = len(packed)
        log.info(f"Fitting {budget:,} bytes: {size:,}")
        if size > budget:
            require(setting < coarsest, f"quant.max_bytes={budget} cannot be met: the smallest possible size is {size}")
            over = setting, size
        else:
            under, best = (setting, size), packed if best is None else max(best, packed, key=len)
            if size >= budget * (1 - TOLERANCE) or setting == finest:
                break
        if last and setting != last[0]:
            slope = max(slope / 4, (last[1] - size) / (setting - last[0]))
        slow = last is not None and abs(size - aim) > abs(last[1] - aim) / 2
        last, setting = (setting, size), setting + (size - aim) / slope
        if over and under and (slow or not min(over[0], under[0]) < setting < max(over[0], under[0])):
            setting = (over[0] + under[0]) / 2
    assert best is not None
    return best
