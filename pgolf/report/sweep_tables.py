"""A sweep's summary in W&B: one more run in its group, which holds the report's tables."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pgolf.report.arms import Arm
from pgolf.report.comparison import Comparison
from pgolf.report.text import as_records, verdict_record
from pgolf.runs.logger import Wandb
from pgolf.system.progress import logging_to

ARMS, SEEDS = "arms", "seeds"
_FIGURES = "name", "tried", "scored", "mean_bpb", "deviation_bpb", "win_nats", "p_value"


def log_tables(arms: Sequence[Path], comparisons: Sequence[Comparison]) -> None:
    """They go where the first arm went. If no arm was logged, neither are they."""
    logger = next(filter(None, map(Wandb.of, arms)), None)
    if logger is None:
        return
    seeds = [_record(arm, comparison.title) for comparison in comparisons for arm in comparison.seeds]
    sweep = Path(os.path.commonpath([arm.parent for arm in arms]))
    with logging_to(None), replace(logger, name="summary").open(sweep, "summary", {}, sweep) as summary:
        summary.table(ARMS, as_records(comparisons))
        summary.table(SEEDS, seeds)


def _record(arm: Arm, text: str) -> dict[str, Any]:
    figures = {figure: getattr(arm, figure) for figure in _FIGURES}
    return figures | {"marks": ", ".join(arm.marks), "text": text} | verdict_record(arm)
