"""Globs in which the name of a folder that exists is a name, whatever characters it holds."""

import glob
import os
from pathlib import Path

from pgolf.errors import UserError, require


def find_files(pattern: str | None, key: str) -> list[Path]:
    """The files that the setting `key` names, in name order."""
    if not pattern:
        raise UserError(f"{key} is not set; give {key}=GLOB")
    path = Path(pattern).expanduser()
    require(not path.is_dir(), f"{key}={pattern} is a folder; name its files, as in {key}='{path / '*'}'")
    matches = map(Path, glob.glob(_as_glob(path), recursive=True))  # noqa: PTH207
    files = sorted(match for match in matches if match.is_file())
    require(files, f"{key}={pattern} matches no file")
    return files


def anchored_pattern(pattern: str) -> str:
    """An absolute glob for the same files. It matches no others even after their folder has gone."""
    return _as_glob(Path(pattern).expanduser().absolute())


def anchored_path(path: str) -> str:
    """Absolute, unless a folder's name would then read as an interpolation, which no stored file may hold."""
    absolute = str(Path(path).expanduser().absolute())
    return path if "${" in absolute else absolute


def escaped(path: Path) -> str:
    """Neither a pattern nor an interpolation."""
    return glob.escape(str(path)).replace("${", "[$]{")


def _as_glob(path: Path) -> str:
    """As much of the path as exists is taken as it is spelled, and only the rest is a pattern."""
    existing = next(part for part in (path, *path.parents) if os.path.lexists(part))
    return str(escaped(existing) / path.relative_to(existing))
