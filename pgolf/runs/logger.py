"""The `logger` component. Results are on disk first, and W&B mirrors them."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pgolf.runs.invocation import Invocation
from pgolf.runs.layout import reading, write_json
from pgolf.runs.result import Result
from pgolf.settings import Settings
from pgolf.system.progress import log

_DESTINATION = "wandb/destination.json"  # in a run folder: the settings that it was logged with, its group filled in


class Logger:
    """Does nothing, which is what `logger=none` and all ranks but the first need."""

    def curve(self, point: dict[str, float]) -> None: ...

    def validation(self, point: dict[str, float]) -> None: ...

    def summary(self, result: Result) -> None: ...


@dataclass(frozen=True)
class Wandb(Settings):
    project: str
    entity: str | None
    name: str | None
    group: str | None
    tags: list[str]
    mode: Literal["auto", "online", "offline"]

    @classmethod
    def of(cls, folder: Path) -> "Wandb | None":
        """Where the run in `folder` was logged, if it was."""
        if not (folder / _DESTINATION).exists():
            return None
        with reading(folder / _DESTINATION) as text:
            return cls(**json.loads(text))

    @contextmanager
    def open(self, folder: Path, command: str, config: dict[str, Any], sweep: Path | None) -> Iterator["WandbLogger"]:
        settings = replace(self, group=sweep.name) if sweep and not self.group else self
        logger = WandbLogger()
        logger.guarded(lambda: logger.start(settings, folder, command, config))
        exit_code = 1
        try:
            yield logger
            exit_code = 0
        finally:  # left open, the run would swallow the next arm of a sweep
            if logger.run:
                logger.guarded(lambda: logger.run.finish(exit_code))


class WandbLogger(Logger):
    run: Any = None
    failed = False

    def start(self, settings: Wandb, folder: Path, command: str, config: dict[str, Any]) -> None:
        import wandb

        mode: Any = os.environ.get("WANDB_MODE") if settings.mode == "auto" else settings.mode
        if not mode:
            mode = "online" if wandb.login(prompt=False, verify=False) else "offline"
        elif mode == "online" and not wandb.login(prompt=False, verify=False):  # init would ask for a key
            log.warning("W&B: not logged in, so logging offline; run `wandb login`")
            mode = "offline"
        self.run = wandb.init(
            project=settings.project,
            entity=settings.entity,
            name=settings.name or Invocation.read(folder).arm or folder.name,
            group=settings.group,
            job_type=command,
            tags=settings.tags,
            config=config,
            dir=folder,
            mode=mode,
            settings=wandb.Settings(silent=True, console="off"),
        )
        write_json(folder / _DESTINATION, asdict(settings))
        log.info(f"W&B: {self.run.url if mode == 'online' else mode}")

    def curve(self, point: dict[str, float]) -> None:
        if self.run:
            values = {f"train/{key}": value for key, value in point.items()}
            self.guarded(lambda: self.run.log(values, step=int(point["step"])))

    def summary(self, result: Result) -> None:
        if self.run:
            values = {key: value for key, value in asdict(result).items() if not isinstance(value, list)}
            for stage in result.stages:
                values |= {f"{stage.name}/{key}": value for key, value in asdict(stage).items() if key != "name"}
            self.guarded(lambda: self.run.summary.update(values))

    def table(self, name: str, rows: list[dict[str, Any]]) -> None:
        if self.run and rows:
            import wandb

            cells = [list(row.values()) for row in rows]
            self.guarded(lambda: self.run.log({name: wandb.Table([*rows[0]], cells)}))

    def guarded(self, action: Callable[[], object]) -> None:
        try:
            action()
        except Exception as error:
            if not self.failed:
                log.warning(f"W&B failed, and the run goes on without it: {error}")
            self.failed = True
