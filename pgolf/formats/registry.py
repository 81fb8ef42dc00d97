"""Components by name. A YAML file on the search path registers one, and its `_target_` names the class.

Stored files hold only that name and plain settings, so loading one can run no code that the user has not registered.
"""

import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import yaml

from pgolf.errors import require
from pgolf.settings import in_use

_PACKAGE = Path(__file__).parents[1]
ROOT = _PACKAGE if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent  # a wheel holds conf/; a checkout has it beside


def to_stored(settings: Any) -> Any:
    return _unfold(settings, lambda cls: {"component": cls.component} if hasattr(cls, "component") else {}, in_use)


def to_config(settings: Any) -> Any:
    return _unfold(settings, lambda cls: {"_target_": f"{cls.__module__}.{cls.__qualname__}"}, _all_values)


def from_stored(group: str, stored: dict[str, Any], config_dirs: Sequence[Path]) -> Any:
    settings = dict(stored)
    name = settings.pop("component")
    files = {file.stem: file for folder in (*config_dirs, ROOT / "conf") for file in (folder / group).glob("*.yaml")}
    target = yaml.safe_load(files[name].read_bytes()).get("_target_") if name in files else None
    require(
        target, f"the {group} {name!r} is not registered; add the folder that has {group}/{name}.yaml (--config-dir)"
    )
    return pkgutil.resolve_name(str(target))(**settings)


def _all_values(settings: Any) -> dict[str, Any]:
    return {field.name: getattr(settings, field.name) for field in fields(settings)}


def _unfold(value: Any, label: Callable[[Any], dict[str, str]], values_of: Callable[[Any], dict[str, Any]]) -> Any:
    if is_dataclass(value):
        return label(type(value)) | {name: _unfold(item, label, values_of) for name, item in values_of(value).items()}
    if isinstance(value, dict):
        return {key: _unfold(item, label, values_of) for key, item in value.items()}
    return value
