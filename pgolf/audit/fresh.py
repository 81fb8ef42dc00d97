"""A fresh start: components whose plug-ins are imported anew, so that their modules and classes remember nothing."""

import copy
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from pgolf.settings import Settings

_KEPT = {"pgolf", "__main__", "__mp_main__"}  # pgolf's own code keeps its compiled kernels, and a program runs once


@contextmanager
def afresh(components: dict[str, Any], caveats: set[str]) -> Iterator[dict[str, Any]]:
    """Copies of `components`. Afterwards the modules are those that were loaded before."""
    classes = [cls for component in components.values() for cls in type(component).__mro__]
    modules = {cls.__module__ for cls in classes if issubclass(cls, Settings)}
    plug_ins = [name for name in modules if name.partition(".")[0] not in _KEPT]
    packages: dict[str, Path] = {}
    loaded: dict[str, ModuleType] = {}
    try:
        try:
            packages = {top: folder for name in plug_ins for top, folder in _packages(name).items()}
            pickled = pickle.dumps(components)
            loaded = _unload(packages)
            copies = pickle.loads(pickled)
        except Exception as error:  # as from a module that registers a name with a library, which takes it only once
            caveats.add(f"A plug-in cannot be imported twice ({error}), so its caches may have outlived a pass.")
            sys.modules.update(loaded)
            copies, packages = copy.deepcopy(components), {}
        yield copies
    finally:
        _unload(packages)
        sys.modules.update(loaded)


def _packages(module: str) -> dict[str, Path]:
    """The plug-in's own top-level name, with its folder. Its neighbours count too, unless they are libraries."""
    file = Path(sys.modules[module].__file__ or "")
    folder = file.parents[module.count(".") + (file.stem == "__init__")]
    installed = any(folder.glob("*.dist-info"))
    names = {module.partition(".")[0]} if installed else {path.stem for path in folder.iterdir()}
    return dict.fromkeys(names - _KEPT, folder)


def _unload(packages: dict[str, Path]) -> dict[str, ModuleType]:
    """The file decides, since a folder beside a plug-in may have the name of a library."""
    unloaded = {}
    for name, module in list(sys.modules.items()):
        if (top := name.partition(".")[0]) in packages:
            file, own = Path(getattr(module, "__file__", None) or ""), packages[top] / top
            if file == own.with_suffix(".py") or file.is_relative_to(own):
                unloaded[name] = sys.modules.pop(name)
    return unloaded
