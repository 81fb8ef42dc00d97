"""What has been found out about a run so far."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pgolf.errors import UserError
from pgolf.system.files import write_atomically
from pgolf.system.progress import log

PLAN = "plan.json"


@dataclass
class Plan:
    """As a context, it writes its figures at the end, also those from before a stage that failed."""

    path: Path
    ranks: int
    figures: dict[str, Any] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)  # each names the override that fixes it

    def report(self, topic: str, finding: str, **figures: Any) -> None:
        log.info(f"{topic:<17}{finding}")
        self.figures |= figures

    def __enter__(self) -> "Plan":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self.problems.append(str(error) if isinstance(error, UserError) else repr(error))
        content = {"ranks": self.ranks, **self.figures, "problems": self.problems}
        write_atomically(self.path, json.dumps(content, indent=2).encode() + b"\n")
