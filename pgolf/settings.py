"""Settings are frozen dataclasses that check their own values, wherever those came from."""

import math
from dataclasses import dataclass, fields
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from pgolf.errors import require


@dataclass(frozen=True)
class Between:
    low: float
    high: float = math.inf
    open_low: bool = False
    open_high: bool = False

    def __contains__(self, value: float) -> bool:
        on_open_end = (self.open_low and value == self.low) or (self.open_high and value == self.high)
        return math.isfinite(value) and self.low <= value <= self.high and not on_open_end

    def __str__(self) -> str:
        low = f"{'above' if self.open_low else 'of at least'} {self.low:,}"
        return low if self.high == math.inf else f"{low} and {'below' if self.open_high else 'at most'} {self.high:,}"


Count = Annotated[int, Between(1)]
Natural = Annotated[int, Between(0)]
Positive = Annotated[float, Between(0, open_low=True)]
NonNegative = Annotated[float, Between(0)]
Share = Annotated[float, Between(0, 1)]
Decay = Annotated[float, Between(0, 1, open_high=True)]


@dataclass(frozen=True)
class Settings:
    def __post_init__(self) -> None:
        hints = get_type_hints(type(self), include_extras=True)
        for field in fields(self):
            value, hint = getattr(self, field.name), hints[field.name]
            require(_fits(value, hint), f"{field.name} must be {_describe(hint)}, not {value!r}")
        self.check()

    def check(self) -> None:
        """Raise a UserError if the fields, each valid alone, do not go together."""


def _fits(value: Any, hint: Any) -> bool:
    origin, args = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return _fits(value, args[0]) and value in args[1]
    if origin in (Union, UnionType):
        return any(_fits(value, option) for option in args)
    if origin is Literal:
        return value in args
    if origin is list:
        return isinstance(value, list) and all(_fits(item, args[0]) for item in value)
    if origin is dict:
        return isinstance(value, dict) and all(_fits(k, args[0]) and _fits(v, args[1]) for k, v in value.items())
    if hint in (int, float):
        return type(value) in (int, hint)
    return hint is Any or isinstance(value, origin or hint)


def _describe(hint: Any) -> str:
    origin, args = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return f"{_describe(args[0])} {args[1]}"
    if origin in (Union, UnionType):
        return " or ".join(map(_describe, args))
    if origin is Literal:
        return " or ".join(map(str, args))
    if origin in (list, dict):
        return f"a {origin.__name__} with each entry {_describe(args[-1])}"
    words = {int: "a whole number", float: "a number", bool: "true or false", str: "text", NoneType: "null"}
    return words.get(hint) or f"a {hint.__name__}"
