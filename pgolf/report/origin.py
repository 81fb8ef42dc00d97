"""How a run was asked for, and why it failed: what its resolved config and its results no longer tell."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pgolf.files import write_atomically
from pgolf.report.layout import ORIGIN, reading
from pgolf.settings import Settings


@dataclass(frozen=True)
class Origin(Settings):
    choices: dict[str, str | None] = field(default_factory=dict)  # the file that each config group used
    given: dict[str, Any] = field(default_factory=dict)  # the overrides of the command line and the sweep
    arm: str | None = None  # those of the overrides that the sweep varies
    error: str | None = None

    def save(self, folder: Path) -> None:
        write_atomically(folder / ORIGIN, json.dumps(asdict(self), indent=2).encode() + b"\n")

    @classmethod
    def read(cls, folder: Path) -> "Origin":
        if not (folder / ORIGIN).exists():
            return cls()
        with reading(folder / ORIGIN) as text:
            return cls(**json.loads(text))
