"""Who may write to a run folder: a new run, or a later attempt at the run that is there. Never another run."""

import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import yaml
from filelock import FileLock, Timeout

from pgolf.errors import UserError, require
from pgolf.files import remove_drafts, replacing, write_atomically
from pgolf.loading import ARTIFACT, CHECKPOINT
from pgolf.report.layout import CONFIG, CURVES, LOCK, RESULT, RESUME, reading
from pgolf.report.origin import Origin

# These cannot change a result. Files are compared by their content, in the run's `inputs`, and not by their names.
_INCIDENTAL = "out", "cache", "logger", "nproc", "data", "checkpoint", "train.save_seconds", "train.log_every"
_MAY_BRANCH = "optim", "device", "precision", "scan", "attention", "compile"
# What a stage that ran out of memory asks to lower. A later attempt does those stages again.
_FOR_MEMORY = "quant.calibration.window", "quant.calibration.sequences", "eval.batch", "ttt.documents", "blend.batch"
_SHOWN_DIFFERENCES = 3


def work_in(folder: Path) -> str | None:
    """The name of a file that shows that the folder holds a run. One that failed before it had any leaves it free."""
    return next((name for name in (RESULT, CHECKPOINT, ARTIFACT, RESUME) if (folder / name).exists()), None)


@contextmanager
def owning(folder: Path, origin: Origin) -> Iterator[None]:
    """Keep other processes out of the folder, and record how its run was asked for, unless it holds an earlier one."""
    with locked(folder), nullcontext() if work_in(folder) else origin.recording(folder):
        yield


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The lock ends with the process, however that ends."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(folder / LOCK, timeout=0))
        except Timeout:
            raise UserError(f"another process is running in {folder}; wait for it, or choose another out=") from None
        except NotImplementedError:
            pass  # some network file systems have no locks
        yield


def take_over(earlier: Path, folder: Path, settings: dict[str, Any], inputs: str) -> dict[str, Any]:
    """The result so far of the run in `earlier`, if this is the same run. Its work is then in `folder` too."""
    branching = not earlier.samefile(folder)
    with reading(earlier / CONFIG) as text:
        stored = yaml.safe_load(text)
        require(isinstance(stored, dict), "it holds no settings")
    result: dict[str, Any] = {}
    if work_in(earlier) != RESUME:  # which has its own record of the inputs
        with reading(earlier / RESULT) as text:
            result = dict(json.loads(text))
    free: tuple[str, ...] = () if result.get("finished") else _FOR_MEMORY
    if branching and not (earlier / CHECKPOINT).exists():
        free += _MAY_BRANCH
    differences = list(_differences(stored, settings, (*_INCIDENTAL, *free)))
    advice = "repeat them" if branching else "repeat them, or choose another out="
    shown = "; ".join(differences[:_SHOWN_DIFFERENCES])
    require(not differences, f"{earlier} already holds a run with other settings ({shown}); {advice}")

    same_inputs = work_in(earlier) == RESUME or result.get("inputs") == inputs
    require(same_inputs, f"{earlier} already holds a run on other text, tokenizer or weights; choose another out=")
    remove_drafts(folder)
    if branching:
        result |= {"finished": False, "stages": []}
        _copy(earlier, folder, CONFIG, CURVES, RESUME)
        if (earlier / CHECKPOINT).exists():
            write_atomically(folder / RESULT, json.dumps(result).encode())
            _copy(earlier, folder, CHECKPOINT)
    return result


def _copy(source: Path, target: Path, *names: str) -> None:
    for name in names:
        if (source / name).exists():
            with replacing(target / name) as draft:
                shutil.copyfile(source / name, draft)


def _differences(old: dict, new: dict, ignored: tuple[str, ...], prefix: str = "") -> Iterator[str]:
    old = _defaults(new) | old  # an earlier release did not write the keys that have been added since
    for name in old | new:
        key, was, now = f"{prefix}{name}", old.get(name), new.get(name)
        if key in ignored:
            continue
        if isinstance(was, dict) and isinstance(now, dict):
            yield from _differences(was, now, ignored, f"{key}.")
        elif was != now:
            yield f"{key} was {_brief(was)}, not {_brief(now)}"


def _defaults(settings: dict) -> dict[str, Any]:
    component = resolve_name(settings["_target_"]) if "_target_" in settings else None
    if not is_dataclass(component):
        return {}
    optional = [field for field in fields(component) if field.name in settings]
    values = {field.name: field.default for field in optional if field.default is not MISSING}
    return values | {field.name: field.default_factory() for field in optional if field.default_factory is not MISSING}


def _brief(value: Any) -> str:
    if isinstance(value, dict):
        return "set" if value else "none"
    return json.dumps(value, default=str)
