"""From a composed config to components. Hydra ends here."""

import re
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import DictConfig, Node, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pgolf.checkpoint import Checkpoint
from pgolf.data.sources import Source
from pgolf.errors import UserError, require
from pgolf.model.architecture import Architecture
from pgolf.quant.quantizer import Quantizer
from pgolf.registry import to_config
from pgolf.report.loggers import Wandb
from pgolf.report.origin import LAUNCH_ONLY
from pgolf.runtime import Runtime
from pgolf.scoring.blends import Blend
from pgolf.scoring.contexts import Context
from pgolf.scoring.learner import Adaptation
from pgolf.settings import Count, Natural, Settings
from pgolf.training.optimizers import MuonAdam
from pgolf.training.schedule import Schedule

# ${unless:${a},b} is b while a is null, and null once a is set.
OmegaConf.register_new_resolver("unless", lambda given, value: value if given is None else None, replace=True)
OmegaConf.register_new_resolver("share", lambda whole, share: max(1, round(whole * share)), replace=True)
OmegaConf.register_new_resolver("least", lambda *values: min(filter(None, values)), replace=True)


def _tuned(default: Any, *, _node_: Node, _root_: DictConfig) -> Any:
    """KEY: ${tuned:a} is a, unless the experiment has a value for tuned.KEY."""
    return OmegaConf.select(_root_, f"tuned.{_node_._get_full_key(None)}", default=default)


OmegaConf.register_new_resolver("tuned", _tuned, replace=True)

_GROUPS = "data", "model", "optim", "train", "quant", "eval", "ttt", "blend", "logger"
_RUNTIME = [field.name for field in fields(Runtime)]
_KEYS = {*_GROUPS, *_RUNTIME, "checkpoint", "out", "nproc", "seed", "cache", "measure"}


@dataclass(frozen=True)
class Launch(Settings):
    nproc: Count
    seed: Natural
    cache: str
    parallel: Count | None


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
    logger: Wandb | None
    runtime: Runtime
    seed: int
    cache: Path
    plain: dict[str, Any]  # all of the above, resolved, as the config had it

    @property
    def yaml(self) -> str:
        return yaml.safe_dump(self.plain, sort_keys=False, allow_unicode=True)


@dataclass(frozen=True)
class Job:
    """One run as Hydra composed it. It is plain data, and can be sent to other processes."""

    command: str
    settings: dict[str, Any]  # not yet resolved: the checkpoint has still to have its say
    given: list[str]  # the keys that the command line or the sweep set
    sweep: Path | None
    config_dirs: list[Path]

    @property
    def folder(self) -> Path:
        return Path(self.settings["out"])

    def in_folder(self, folder: Path) -> "Job":
        return replace(self, settings=self.settings | {"out": str(folder)})

    @property
    def checkpoint(self) -> Path:
        path = self._select("checkpoint")
        require(path is not None, f"{self.command} needs checkpoint=PATH")
        return Path(str(path)).expanduser()

    @property
    def resume(self) -> Path | None:
        path = self._select("resume")
        return None if path is None else Path(str(path))

    @property
    def tokenizer(self) -> str | None:
        """The tokenizer that was asked for, in place of the checkpoint's."""
        return self._select("data.tokenizer") if {"data", "data.tokenizer"} & set(self.given) else None

    @property
    def runtime(self) -> Runtime:
        return Runtime(**{key: self._select(key) for key in _RUNTIME})

    @property
    def launch(self) -> Launch:
        return Launch(**{field.name: self._select(field.name) for field in fields(Launch)})

    def build(self, stored: Checkpoint | None = None) -> Config:
        config = OmegaConf.create(self.settings)
        try:
            if stored:
                self._inherit(config, stored)
            plain: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
        except OmegaConfBaseException as error:
            raise UserError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
        plain = {key: value for key, value in plain.items() if key not in (*LAUNCH_ONLY, "tuned")}
        for key in plain.keys() - _KEYS:  # one of the user's own is fine if something reads it, or another arm may
            require(self.sweep or re.search(rf"[{{:]{re.escape(key)}\b", str(self.settings)), f"{key} is not a setting")
        components = {group: build_component(group, plain.get(group)) for group in _GROUPS}
        launch = self.launch
        cache = Path(launch.cache).expanduser()
        return Config(**components, runtime=self.runtime, seed=launch.seed, cache=cache, plain=plain)

    def _inherit(self, config: DictConfig, stored: Checkpoint) -> None:
        """The checkpoint's model, data and window replace the defaults, but not what was given."""
        inherited = {"model": stored.model.architecture, "data": stored.data, "train.window": stored.window}
        for key, value in inherited.items():
            if not {key, key.partition(".")[0]} & set(self.given):
                OmegaConf.update(config, key, to_config(value), merge=False)
                for given in self.given:
                    if given.startswith(f"{key}."):
                        OmegaConf.update(config, given, self._select(given), merge=False)

    def _select(self, key: str) -> Any:
        return OmegaConf.select(self._tree, key)

    @cached_property
    def _tree(self) -> DictConfig:
        return OmegaConf.create(self.settings)


def build_component(group: str, settings: Any) -> Any:
    if not settings:
        return None
    require(isinstance(settings, dict) and "_target_" in settings, f"{group} has settings but no component: {settings}")
    try:
        return instantiate({group: settings}, _convert_="all")[group]
    except InstantiationException as error:
        place = str(error).rpartition("full_key: ")[2].splitlines()[0] if "full_key: " in str(error) else group
        raise UserError(f"{place}: {error.__cause__ or error}") from None
