"""How a sweep ends: with its report, however its arms fared and wherever they ran."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from pgolf.cli.roster import Roster
from pgolf.errors import UserError, require
from pgolf.runs.result import Result


class SweepFolder(Callback):
    """A launcher such as submitit runs no arm in this process, which then has only Hydra's word for where they are."""

    path: ClassVar[Path | None] = None
    searching: ClassVar[bool] = False

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        SweepFolder.path, SweepFolder.searching = Path(config.hydra.sweep.dir), is_search(config.hydra)


def is_search(hydra: Any) -> bool:
    """Whether a plug-in such as Optuna picks the arms, by the scores of those before."""
    return not hydra.sweeper["_target_"].endswith("BasicSweeper")


def search_score(folder: Path) -> float | None:
    """None for a trial that diverged or is over the cap, which must not win."""
    result = Result.read(folder)
    return result.val_bpb if result.finished and not result.over_cap else None


@contextmanager
def reporting(roster: Roster) -> Iterator[None]:
    SweepFolder.path = None
    try:
        yield
    except KeyboardInterrupt:
        if SweepFolder.path:
            print(f"Stopped. To go on, run the same command with out={SweepFolder.path}", file=sys.stderr)
        raise
    finally:
        arms = _close(roster)
    if arms and SweepFolder.searching:
        require(any(map(search_score, arms)), "every trial failed, diverged or was over the cap")


def _close(roster: Roster) -> list[Path]:
    if not SweepFolder.path:
        return []
    arms = roster.folders(SweepFolder.path)
    roster.discard(SweepFolder.path)
    if arms:
        _report(arms)
    return arms


def _report(arms: list[Path]) -> None:
    from pgolf.cli.report import report

    try:
        report(arms)
    except UserError as error:  # raised, it would hide how the sweep itself ended
        print(f"No report: {error}", file=sys.stderr)
