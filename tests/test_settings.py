"""Settings check themselves, and keep their stored form as they gain fields."""

import math
from dataclasses import dataclass, make_dataclass

import pytest

from pgolf.errors import UserError
from pgolf.formats.registry import to_stored
from pgolf.settings import Count, Positive, Settings, added, stable_repr


@dataclass(frozen=True)
class Part(Settings):
    size: Count
    rates: dict[str, Positive]
    windows: list[Count] = added([])


@pytest.mark.parametrize(
    ("size", "rate", "message"),
    [(0, 1, "size must be greater"), (True, 1, "valid integer"), ("3", 1, "not '3'"), (1, math.inf, "finite")],
)
def test_a_wrong_value_is_named(size, rate, message):
    with pytest.raises(UserError, match=message):
        Part(size, {"a": rate})


def test_an_added_field_shows_only_once_it_is_used():
    before = make_dataclass("Part", ["size", "rates"])(3, {"a": 0.5})
    assert stable_repr((1, Part(3, {"a": 0.5}))) == repr((1, before))
    assert to_stored(Part(3, {})) == {"size": 3, "rates": {}}
    assert to_stored(Part(3, {}, windows=[2]))["windows"] == [2]
    assert "windows=[2]" in stable_repr(Part(3, {}, windows=[2]))
    assert stable_repr(Part) == repr(Part)
