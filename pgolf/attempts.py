"""Who may write to a run folder: a new run, or a later attempt at the run that is there. Never another run."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import yaml

from pgolf.errors import UserError, require
from pgolf.files import remove_drafts, replacing, write_atomically
from pgolf.loading import ARTIFACT, CHECKPOINT
from pgolf.report.layout import CONFIG, CURVES, LOG, RESULT, RESUME, reading

# These cannot change a result. Files are compared by their content, in the run's `inputs`, and not by their names.
_INCIDENTAL = "out", "cache", "logger", "nproc", "data", "checkpoint", "train.save_seconds", "train.log_every"
_MAY_BRANCH = "optim", "device", "precision", "scan", "attention", "compile"
_SHOWN_DIFFERENCES = 3


def work_in(folder: Path) -> str | None:
    """The name of a file that shows that the folder holds a run. One that failed before it had any leaves it free."""
    return next((name for name in (RESULT, CHECKPOINT, ARTIFACT, RESUME) if (folder / name).exists()), None)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The lock ends with the process, however that ends."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / LOG).open("a") as file:
        try:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another process is running in {folder}; wait for it, or choose another out=") from None
        except (ImportError, OSError):
            pass  # Windows, and some network file systems, have no such locks
        yield


def is_free(folder: Path) -> bool:
    if work_in(folder):
        return False
    with suppress(UserError), locked(folder) if (folder / LOG).exists() else nullcontext():
        return True
    return False


def take_over(earlier: Path, folder: Path, settings: dict[str, Any], inputs: str) -> dict[str, Any]:
    """The result so far of the run in `earlier`, if this is the same run. Its work is then in `folder` too."""
    branching = not earlier.samefile(folder)
    with reading(earlier / CONFIG) as text:
        stored = yaml.safe_load(text)
        require(isinstance(stored, dict), "it holds no settings")
    free = _MAY_BRANCH if branching and not (earlier / CHECKPOINT).exists() else ()
    differences = list(_differences(stored, settings, (*_INCIDENTAL, *free)))
    advice = "repeat them" if branching else "repeat them, or choose another out="
    shown = "; ".join(differences[:_SHOWN_DIFFERENCES])
    require(not differences, f"{earlier} already holds a run with other settings ({shown}); {advice}")

    result: dict[str, Any] = {}
    if work_in(earlier) != RESUME:  # which has its own record of the inputs
        with reading(earlier / RESULT) as text:
            result = dict(json.loads(text))
        same = result.get("inputs") == inputs
        require(same, f"{earlier} already holds a run on other text, tokenizer or weights; choose another out=")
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
    for name in old | new:
        key, was, now = f"{prefix}{name}", old.get(name), new.get(name)
        if key in ignored:
            continue
        if isinstance(was, dict) and isinstance(now, dict):
            yield from _differences(was, now, ignored, f"{key}.")
        elif was != now:
            yield f"{key} was {_brief(was)}, not {_brief(now)}"


def _brief(value: Any) -> str:
    if isinstance(value, dict):
        return "set" if value else "none"
    return json.dumps(value, default=str)
