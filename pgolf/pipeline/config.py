"""From plain settings to components."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import yaml

from pgolf.data.sources import Source
from pgolf.errors import UserError, require
from pgolf.formats.checkpoint import Checkpoint
from pgolf.legacy import with_current_targets
from pgolf.model.architecture import Architecture
from pgolf.quant.quantizer import Quantizer
from pgolf.runs.logger import LoggerSettings
from pgolf.scoring.blends import Blend
from pgolf.scoring.contexts import Context
from pgolf.scoring.learner import Adaptation
from pgolf.settings import Count, Natural, Settings
from pgolf.system.runtime import Runtime
from pgolf.training.optimizers import MuonAdam
from pgolf.training.schedule import Schedule

GROUPS = "data", "model", "optim", "train", "quant", "eval", "ttt", "blend", "logger"
RUNTIME_KEYS = [field.name for field in fields(Runtime)]


@dataclass(frozen=True)
class Config(Settings):
    data: Source
    model: Architecture
    optim: MuonAdam | None
    train: Schedule
    quant: Quantizer | None
    eval: Context | None
    ttt: Adaptation | None
    blend: Blend | None
    logger: LoggerSettings | None
    runtime: Runtime
    seed: Natural
    nproc: Count
    cache: Path
    plain: dict[str, Any]  # the settings that all of the above were built from

    @classmethod
    def build(cls, plain: dict[str, Any]) -> "Config":
        plain = with_current_targets(plain)
        components = {group: build_component(group, plain.get(group)) for group in GROUPS}
        runtime = Runtime(**{key: plain[key] for key in RUNTIME_KEYS})
        cache = Path(str(plain["cache"])).expanduser()
        return cls(**components, runtime=runtime, seed=plain["seed"], nproc=plain["nproc"], cache=cache, plain=plain)

    @property
    def yaml(self) -> str:
        return yaml.safe_dump(self.plain, sort_keys=False, allow_unicode=True)


@dataclass(frozen=True)
class Job:
    """One run: what it does, with which settings, and where."""

    command: str
    config: Config
    folder: Path
    stored: Checkpoint | None = None  # what `checkpoint=` names
    resume: Path | None = None
    sweep: Path | None = None
    config_dirs: Sequence[Path] = ()
    warnings: Sequence[str] = ()  # about its settings, for the log
    parent: Checkpoint | None = None  # what `init=` names


def build_component(group: str, settings: Any) -> Any:
    if not settings:
        return None
    require(isinstance(settings, dict) and "_target_" in settings, f"{group} has settings but no component: {settings}")
    return _instantiate(group, settings)


def _instantiate(place: str, value: Any) -> Any:
    """As Hydra would. A record's script builds its components too, and so has no need of Hydra."""
    if isinstance(value, list):
        return [_instantiate(f"{place}.{index}", item) for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    arguments = {key: _instantiate(f"{place}.{key}", item) for key, item in value.items()}
    if "_target_" not in arguments:
        return arguments
    arguments.pop("_convert_", None)
    try:
        target = partial(resolve_name(arguments.pop("_target_")), *arguments.pop("_args_", []))
        if arguments.pop("_partial_", False):
            return partial(target, **arguments)
        return target(**arguments)
    except Exception as error:
        raise UserError(f"{place}: {error}") from None
