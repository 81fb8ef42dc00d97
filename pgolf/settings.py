"""Settings are frozen dataclasses that check their own values, wherever those came from."""

import copy
import math
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from functools import cache
from typing import Annotated, Any, get_type_hints

from pydantic import ConfigDict, Field, FiniteFloat, TypeAdapter, ValidationError
from pydantic_core import CoreSchema, core_schema

from pgolf.errors import UserError


def Between(low: float, high: float = math.inf, open_low: bool = False, open_high: bool = False) -> Any:
    """A number's bounds, as in `Annotated[int, Between(1, 16)]`."""
    bounds: dict[str, Any] = {"gt" if open_low else "ge": low, "lt" if open_high else "le": high}
    return Field(**{key: bound for key, bound in bounds.items() if math.isfinite(bound)})


Count = Annotated[int, Between(1)]
Natural = Annotated[int, Between(0)]
Positive = Annotated[FiniteFloat, Between(0, open_low=True)]
NonNegative = Annotated[FiniteFloat, Between(0)]
Share = Annotated[float, Between(0, 1)]
Decay = Annotated[float, Between(0, 1, open_high=True)]


@dataclass(frozen=True)
class Settings:
    """Each field is held to its annotation, and is never converted."""

    def __post_init__(self) -> None:
        cls: type = type(self)
        names = [each.name for each in fields(self)]
        try:
            _validator(cls).validate_python(tuple(getattr(self, name) for name in names))
        except ValidationError as error:
            raise UserError(_explain(error, names)) from None
        self.check()

    def check(self) -> None:
        """Raise a UserError if the fields, each valid alone, do not go together."""

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> CoreSchema:
        """As another's field, it has already checked itself."""
        return core_schema.is_instance_schema(cls)


def added(default: Any) -> Any:
    """A field that the first release lacked. While it has its default it is neither stored nor fingerprinted, so
    files and runs that do not use it stay as they were. The default must be the behaviour from before it existed."""
    return field(default_factory=lambda: copy.deepcopy(default), metadata={"unset": default}, kw_only=True)


def in_use(settings: Any) -> dict[str, Any]:
    """A dataclass's values, without those of `added` fields that have their default."""
    values = {each: getattr(settings, each.name) for each in fields(settings)}
    return {each.name: value for each, value in values.items() if each.metadata.get("unset", MISSING) != value}


def stable_repr(value: Any) -> str:
    """The `repr` that settings had before the fields that they do not use were added."""
    if is_dataclass(value) and not isinstance(value, type):
        shown = ", ".join(f"{name}={stable_repr(item)}" for name, item in in_use(value).items())
        return f"{type(value).__qualname__}({shown})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {stable_repr(item)}" for key, item in value.items()) + "}"
    if type(value) is tuple and len(value) > 1:
        return f"({', '.join(map(stable_repr, value))})"
    return repr(value)


@cache
def _validator(cls: Any) -> TypeAdapter:
    hints = get_type_hints(cls, include_extras=True)
    in_order = tuple(hints[each.name] for each in fields(cls))
    return TypeAdapter(tuple[in_order], config=ConfigDict(strict=True, arbitrary_types_allowed=True))  # type: ignore


def _explain(error: ValidationError, names: list[str]) -> str:
    """The first wrong value. Where a field may be one of several types, each has its complaint."""
    first, *others = error.errors()
    index: Any = first["loc"][0]
    complaints = [first, *(other for other in others if other["loc"][0] == index)]
    wanted = dict.fromkeys(complaint["msg"].removeprefix("Input should be ") for complaint in complaints)
    return f"{names[index]} must be {' or '.join(wanted)}, not {first['input']!r}"
