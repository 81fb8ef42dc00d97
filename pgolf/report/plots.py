"""The plots of a comparison."""

import io
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import matplotlib
import textalloc
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.rcsetup import cycler
from matplotlib.ticker import FixedLocator, NullLocator, StrMethodFormatter

from pgolf.report.comparison import Comparison, Row
from pgolf.report.names import group_runs, printable
from pgolf.rules import CAP
from pgolf.runs.reading import Run

_CAP_MB = CAP / 1e6
_WIDTH = 10  # inches
_LINEAR_MBPB = 1  # gaps are plotted linearly up to here, which admits negative ones, and logarithmically beyond
_COLOURS = "#1f6fb4", "#d9541e", "#2a9356", "#8a5bb8", "#b8860b", "#17a2b0", "#c2408f", "#666666"
_STYLE: Any = {
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.prop_cycle": cycler(linestyle=["-", "--", ":"]) * cycler(color=_COLOURS),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "grid.color": "0.92",
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "pgolf",  # the same runs give the same file
    "text.parse_math": False,  # a name may hold dollar signs
}
_LEADERS = {"c": "0.5", "linewidth": 0.6, "linestyle": "-"}  # from a label to its point
_LABELS: Any = {"textsize": 8.5, "max_distance": 0.3, "avoid_label_lines_overlap": True, "plot_kwargs": _LEADERS}


def render(plot: Callable[[Comparison], Figure], comparison: Comparison, form: str) -> bytes:
    content = io.BytesIO()
    with matplotlib.rc_context(_STYLE):
        plot(comparison).savefig(content, format=form, dpi=160, metadata={"Date": None})
    return content.getvalue()


def has_gaps(comparison: Comparison) -> bool:
    return any(_size_and_gap(row) for row in comparison.rows)


def has_changes(comparison: Comparison) -> bool:
    return any(_changes(row) for row in comparison.rows)


def has_curves(comparison: Comparison) -> bool:
    return any(len(row.run.curve()) for row in comparison.rows)


def gap_against_size(comparison: Comparison) -> Figure:
    """Runs that differ only in their budget make a line, and every other run a labelled point."""
    figure = Figure((_WIDTH, 6), layout="constrained")
    axes = figure.subplots()
    points = {row.run: point for row in comparison.rows if (point := _size_and_gap(row))}
    names = _names(comparison)
    labelled = []
    lines: dict[str, Line2D] = {}
    for name, runs in group_runs(list(points), "quant.max_bytes").items():
        series = sorted(points[run] for run in runs)
        if len(series) > 1:
            colour = _COLOURS[(1 + len(lines)) % len(_COLOURS)]
            [lines[_label(name)]] = axes.plot(*zip(*series, strict=True), "s-", color=colour, markersize=5)
        else:
            axes.plot(*series[0], "o", color=_COLOURS[0], markeredgecolor="white", markersize=7, zorder=3)
            labelled.append((*series[0], _label(names[runs[0]])))
    budgets = list(lines.values())
    sizes, gaps = zip(*points.values(), strict=True)
    axes.set(xlabel="artifact, MB", ylabel=_axis_title("quantization gap, mBPB", comparison))
    _scale_gaps(axes, gaps)
    axes.axhline(0, color="0.6", linewidth=0.8)
    if max(sizes) > 0.8 * _CAP_MB:  # further off, the line would squeeze the points into a corner
        lines[f"the cap, {_CAP_MB:g} MB"] = axes.axvline(_CAP_MB, color="0.4", linestyle="--", linewidth=0.9)
    axes.margins(0.1, 0.08)
    if lines:
        figure.legend(list(lines.values()), list(lines), loc="outside upper center", ncols=min(3, len(lines)))
    figure.draw_without_rendering()  # labels are placed in pixels, so the layout must be final
    figure.set_layout_engine("none")
    axes.set_autoscale_on(False)
    if labelled:
        x_lines, y_lines = [line.get_xdata() for line in budgets], [line.get_ydata() for line in budgets]
        obstacles: Any = {"x_scatter": sizes, "y_scatter": gaps, "x_lines": x_lines, "y_lines": y_lines}
        x, y, texts = map(list, zip(*labelled, strict=True))
        textalloc.allocate(axes, x, y, texts, **obstacles, **_LABELS)
    return figure


def waterfall(comparison: Comparison) -> Figure:
    """Each stage's bar starts where the one before it ended."""
    changes = {row.run: _changes(row) for row in comparison.rows if _changes(row)}
    height = sum(len(steps) + 0.6 for steps in changes.values())  # in bars
    figure = Figure((_WIDTH, 1.2 + 0.17 * height), layout="constrained")
    axes = figure.subplots()
    shown = [stage for stage in comparison.stages if any(stage in steps for steps in changes.values())]
    colours = {stage: _COLOURS[index % len(_COLOURS)] for index, stage in enumerate(shown)}
    top, ticks = 0.0, []
    for steps in changes.values():
        reached = 0.0
        for index, (stage, change) in enumerate(steps.items()):
            axes.barh(top + index, change, 0.9, left=reached, color=colours[stage])
            end = max(reached, reached + change), top + index
            axes.annotate(f"{change:+.2f}", end, (3, 0), textcoords="offset points", va="center", fontsize=8)
            reached += change
        ticks.append(top + (len(steps) - 1) / 2)
        top += len(steps) + 0.6
    axes.use_sticky_edges = False
    names = _names(comparison)
    axes.set_yticks(ticks, [_shortened(names[run]) for run in changes], fontsize=9)
    axes.set(ylim=(top - 0.6, -1), xlabel=_axis_title("change since the first stage, mBPB", comparison), xmargin=0.12)
    axes.axvline(0, color="0.4", linewidth=0.8)
    axes.grid(False, axis="y")
    keys = [Patch(color=colour) for colour in colours.values()]
    figure.legend(keys, [printable(stage) for stage in shown], loc="outside upper center", ncols=len(shown))
    return figure


def curves(comparison: Comparison) -> Figure:
    trained = {name: curve for run, name in _names(comparison).items() if len(curve := run.curve())}
    figure = Figure((_WIDTH, 3.8 + 0.11 * len(trained)), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    for steps, seconds, losses in (curve.T for curve in trained.values()):
        by_step.plot(steps, losses, marker=".", markevery=[-1], linewidth=1.2)
        by_time.plot(seconds, losses, marker=".", markevery=[-1], linewidth=1.2)
    by_step.set(xlabel="step", ylabel="training loss, nats per target")
    by_time.set(xlabel="seconds")
    # The first step's loss is that of an untrained model, and would flatten all that follows.
    later = [loss for curve in trained.values() for loss in curve[1:, 2]]
    if len(later) > 4 * len(trained) and (spread := max(later) - min(later)):
        by_step.set_ylim(min(later) - 0.05 * spread, max(later) + 0.15 * spread)
    names = [_shortened(name) for name in trained]
    figure.legend(by_step.lines, names, loc="outside lower center", ncols=2, fontsize=9)
    return figure


def _size_and_gap(row: Row) -> tuple[float, float] | None:
    size = row.run.result.artifact_bytes
    return (size / 1e6, row.gap.mbpb) if size and row.gap else None


def _changes(row: Row) -> dict[str, float]:
    """In mBPB, by stage."""
    scores = [(stage, bpb) for stage, bpb in row.run.scores.items() if bpb is not None]
    return {stage: 1000 * (bpb - before) for (_, before), (stage, bpb) in pairwise(scores)}


def _scale_gaps(axes: Axes, gaps: Sequence[float]) -> None:
    """Gaps of one order of magnitude would be a thin band on a logarithmic scale."""
    if max(map(abs, gaps)) > 10 * max(_LINEAR_MBPB, min(map(abs, gaps))):
        axes.set_yscale("symlog", linthresh=_LINEAR_MBPB, linscale=0.5)
        ticks = [0.5, *(digit * 10**power for power in range(5) for digit in (1, 2, 5))]
        axes.yaxis.set_major_locator(FixedLocator(sorted([0, *ticks, *(-tick for tick in ticks)])))
        axes.yaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.set_ylabel(f"{axes.get_ylabel()}; logarithmic above {_LINEAR_MBPB}")


def _axis_title(quantity: str, comparison: Comparison) -> str:
    return f"{quantity} (partial)" if comparison.partial else quantity


def _names(comparison: Comparison) -> dict[Run, str]:
    """Without the settings that only tell these runs from another table's, and would crowd out those that differ."""
    words = {row.run: row.name.split(" ") for row in comparison.rows}
    shared = set.intersection(*map(set, words.values()))
    return {run: " ".join([word for word in own if word not in shared] or own) for run, own in words.items()}


def _label(name: str) -> str:
    return _shortened(name.removeprefix("quant="))


def _shortened(name: str, most: int = 64) -> str:
    """A longer name would leave the plot no room."""
    return name if len(name) <= most else f"{name[: most // 2]}…{name[1 - most // 2 :]}"
