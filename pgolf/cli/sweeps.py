"""How a sweep ends: with its report, however its arms fared and wherever they ran."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from pgolf.errors import UserError
from pgolf.runs.layout import ORIGIN, in_natural_order


class SweepFolder(Callback):
    """A launcher such as submitit runs no arm in this process, which then has only Hydra's word for where they are."""

    path: ClassVar[Path | None] = None

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        SweepFolder.path = Path(config.hydra.sweep.dir)


@contextmanager
def reporting(arms: list[Path]) -> Iterator[None]:
    """The block adds the folders of the arms that this process starts."""
    SweepFolder.path = None
    try:
        yield
    except KeyboardInterrupt:
        if arms:
            print(f"Stopped. To go on, run the same command with out={SweepFolder.path}", file=sys.stderr)
        raise
    finally:
        if SweepFolder.path and (found := arms or _arms_in(SweepFolder.path)):
            _report(found)


def _arms_in(folder: Path) -> list[Path]:
    return sorted((file.parent for file in folder.glob(f"*/{ORIGIN}")), key=in_natural_order)


def _report(arms: list[Path]) -> None:
    from pgolf.cli.report import report

    try:
        report(arms)
    except UserError as error:  # raised, it would hide how the sweep itself ended
        print(f"No report: {error}", file=sys.stderr)
