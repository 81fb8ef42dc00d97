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
    sources: list[Path] = []
    loaded: dict[str, ModuleType] = {}
    try:
        sources = [source for name in modules if name.partition(".")[0] not in _KEPT for source in _sources(name)]
        pickled = pickle.dumps(components)
        loaded = _unload(sources)
        copies = pickle.loads(pickled)
    except Exception as error:  # as from a module that registers a name with a library, which takes it only once
        caveats.add(f"A plug-in cannot be imported twice ({error}), so its caches may have outlived a pass.")
        sys.modules.update(loaded)
        copies, sources = copy.deepcopy(components), []
    try:
        yield copies
    finally:
        _unload(sources)
        sys.modules.update(loaded)


def _sources(module: str) -> list[Path]:
    """The plug-in's top-level module or package, with no suffix. Its neighbours count too, unless in site-packages."""
    file = Path(sys.modules[module].__file__ or "")
    folder = file.parents[module.count(".") + (file.stem == "__init__")]
    installed = any(folder.glob("*.dist-info"))
    names = {module.partition(".")[0]} if installed else {path.stem for path in folder.iterdir()}
    return [folder / name for name in names - _KEPT]


def _unload(sources: list[Path]) -> dict[str, ModuleType]:
    """The file decides, since a folder beside a plug-in may have the name of a library."""
    unloaded, prefixes = {}, tuple(source.name for source in sources)
    for name in [name for name in sys.modules if name.startswith(prefixes)]:
        file = Path(getattr(sys.modules[name], "__file__", None) or "")
        if any(file == source.with_suffix(".py") or file.is_relative_to(source) for source in sources):
            unloaded[name] = sys.modules.pop(name)
    return unloaded
