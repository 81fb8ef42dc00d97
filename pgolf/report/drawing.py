"""What all plots share: their size, colours and names, and a series for each arm."""

from pgolf.report.comparison import Comparison, Row
from pgolf.report.names import group_runs

WIDTH = 10  # inches
COLOURS = "#1f6fb4", "#d9541e", "#2a9356", "#8a5bb8", "#b8860b", "#17a2b0", "#c2408f", "#7a5230"


def series(comparison: Comparison) -> dict[str, list[Row]]:
    """The runs of each arm by its name, the best arm first. A lone arm is shown seed by seed."""
    rows = {row.run: row for row in comparison.rows}
    ranks = {run: rank for rank, arm in enumerate(comparison.arms) for run in arm.runs}
    groups = group_runs(sorted(rows, key=lambda run: ranks.get(run, len(rows))), "seed")
    if len(groups) > 1:
        return {name: [rows[run] for run in runs] for name, runs in groups.items()}
    # Without the settings that only tell these runs from another table's, and would crowd out those that differ.
    words = [row.name.split(" ") for row in comparison.rows]
    shared = set.intersection(*map(set, words))
    names = (" ".join([word for word in own if word not in shared] or own) for own in words)
    return {name: [row] for name, row in zip(names, comparison.rows, strict=True)}


def shortened(name: str, most: int = 64) -> str:
    """A longer name would leave the plot no room."""
    return name if len(name) <= most else f"{name[: most // 2]}…{name[1 - most // 2 :]}"


def axis_title(quantity: str, comparison: Comparison) -> str:
    return f"{quantity} (partial)" if comparison.partial else quantity
