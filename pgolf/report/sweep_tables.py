"""A sweep's summary in W&B: one more run in its group, which holds the report's tables."""

import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from pgolf.report.comparison import Comparison
from pgolf.report.text import as_records
from pgolf.runs.logger import Wandb
from pgolf.system.progress import logging_to

ARMS, SEEDS = "arms", "seeds"


def log_tables(arms: Sequence[Path], comparisons: Sequence[Comparison]) -> None:
    """They go where the first arm went. If no arm was logged, neither are they."""
    logger = next(filter(None, map(Wandb.of, arms)), None)
    if logger is None:
        return
    seeds = [
        asdict(seeds) | {"marks": ", ".join(seeds.marks), "text": comparison.title}
        for comparison in comparisons
        for seeds in comparison.seeds
    ]
    sweep = Path(os.path.commonpath([arm.parent for arm in arms]))
    with logging_to(None), replace(logger, name="summary").open(sweep, "summary", {}, sweep) as summary:
        summary.table(ARMS, as_records(comparisons))
        summary.table(SEEDS, seeds)
