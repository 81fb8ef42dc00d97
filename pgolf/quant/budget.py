"""Finding the setting at which an artifact just fits its budget."""

from collections.abc import Callable, Sized
from typing import NamedTuple, TypeVar

from pgolf.errors import require
from pgolf.system.progress import log

Packed = TypeVar("Packed", bound=Sized)

TOLERANCE = 0.001  # the share of the budget that may go unused
_ATTEMPTS = 60


class _Trial(NamedTuple):
    setting: float
    size: int


def fit(
    attempt: Callable[[float], Packed],
    budget: int,
    finest: float,
    coarsest: float,
    guess: float,
    slope: float,
    label: str = "quant.max_bytes",
) -> Packed:
    """The largest attempt within `budget`. Sizes fall from `finest` to `coarsest`, by about `slope` bytes a unit.

    Attempts are expensive and sizes nearly linear, so this is the secant method, kept inside what is known. `label`
    is what the user calls the budget.
    """
    aim = budget * (1 - TOLERANCE / 2)
    over = under = None  # the last setting on each side of the budget
    last: _Trial | None = None
    best, setting = None, guess
    for _ in range(_ATTEMPTS):
        setting = min(max(setting, finest), coarsest)
        packed = attempt(setting)
        size = len(packed)
        log.info(f"Fitting {budget:,} bytes: {size:,}")
        if size > budget:
            require(setting < coarsest, f"{label}={budget} cannot be met: the smallest possible size is {size}")
            over = setting
        else:
            under, best = setting, packed if best is None else max(best, packed, key=len)
            if size >= budget * (1 - TOLERANCE) or setting == finest:
                break
        if last and setting != last.setting:
            slope = max(slope / 4, (last.size - size) / (setting - last.setting))
        slow = last is not None and abs(size - aim) > abs(last.size - aim) / 2
        last = _Trial(setting, size)
        setting += (size - aim) / slope
        if over is not None and under is not None and (slow or not min(over, under) < setting < max(over, under)):
            setting = (over + under) / 2
    assert best is not None
    return best
