"""The import paths of the first release, which plug-ins and stored configs still use."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    "pgolf.checkpoint": "pgolf.formats.checkpoint",
    "pgolf.files": "pgolf.system.files",
    "pgolf.model.inlet": "pgolf.model.documents",
    "pgolf.progress": "pgolf.system.progress",
    "pgolf.quant.artifact": "pgolf.formats.artifact",
    "pgolf.quant.encodings": "pgolf.formats.encodings",
    "pgolf.ranks": "pgolf.system.ranks",
    "pgolf.report.loggers": "pgolf.runs.logger",
    "pgolf.runtime": "pgolf.system.runtime",
    "pgolf.scoring.chunk_training": "pgolf.ttt.chunk_training",
    "pgolf.scoring.lora": "pgolf.ttt.lora",
    "pgolf.scoring.slot": "pgolf.ttt.slot",
    "pgolf.sweeping": "pgolf.cli.sweeps",
    "pgolf.training.exchange": "pgolf.system.collectives",
}
_OLD_NAMES = {"all_reduce": "add_up", "broadcast": "from_first", "world_size": "count", "DocumentState": "InletState"}


def with_current_targets(settings: Any) -> Any:
    """A config in which every `_target_` has the path that its class has today."""
    if isinstance(settings, list):
        return [with_current_targets(item) for item in settings]
    if not isinstance(settings, dict):
        return settings
    current = {key: with_current_targets(value) for key, value in settings.items()}
    module, _, name = str(settings.get("_target_")).rpartition(".")
    if module in MOVED:
        current["_target_"] = f"{MOVED[module]}.{name}"
    return current


class _OldPaths(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        for name, value in vars(import_module(MOVED[module.__name__])).items():
            if not name.startswith("__"):
                setattr(module, name, value)
                setattr(module, _OLD_NAMES.get(name, name), value)


sys.meta_path.append(_OldPaths())
