"""Curves by step and by second. An arm's seeds share a colour, and among many arms only the leaders have one."""

from collections.abc import Callable

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from pgolf.report.comparison import Comparison
from pgolf.report.drawing import COLOURS, WIDTH, series, shortened
from pgolf.runs.reading import Run

_CONTROL, _OTHERS = "#1c2228", "0.82"


def has_training(comparison: Comparison) -> bool:
    return any(len(row.run.curve()) for row in comparison.rows)


def has_validation(comparison: Comparison) -> bool:
    return any(len(row.run.validation_curve()) for row in comparison.rows)


def training(comparison: Comparison) -> Figure:
    return _by_step_and_second(comparison, Run.curve, "training loss, nats per target")


def validation(comparison: Comparison) -> Figure:
    return _by_step_and_second(comparison, Run.validation_curve, "bpb on part of the validation text")


def _by_step_and_second(comparison: Comparison, read: Callable[[Run], np.ndarray], quantity: str) -> Figure:
    arms = series(comparison)
    found = {name: [curve for row in rows if len(curve := read(row.run))] for name, rows in arms.items()}
    curves = {name: own for name, own in found.items() if own}
    controls = [name for name in curves if any(row.is_baseline for row in arms[name])]
    leaders = [name for name in curves if name not in controls]
    colours = dict.fromkeys(controls, _CONTROL) | dict(zip(leaders, COLOURS, strict=False))

    figure = Figure((WIDTH, 3.8 + 0.11 * len(colours)), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    for name, own in curves.items():
        style = {"color": colours.get(name, _OTHERS), "zorder": 2 + (name in colours) + (name in controls)}
        for steps, seconds, values in (curve.T for curve in own):
            by_step.plot(steps, values, ".-", markevery=[-1], linewidth=1, **style)
            by_time.plot(seconds, values, ".-", markevery=[-1], linewidth=1, **style)
    by_step.set(xlabel="step", ylabel=quantity)
    by_step.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    by_time.set(xlabel="seconds of training")
    # The start, with a model that has learned little, would flatten all that follows.
    every = [curve for own in curves.values() for curve in own]
    later = [value for curve in every for value in curve[max(1, len(curve) // 10) :, 2]]
    if len(later) > 4 * len(every) and (spread := max(later) - min(later)):
        by_step.set_ylim(min(later) - 0.05 * spread, max(later) + 0.15 * spread)

    roles = dict.fromkeys(controls, " (control)") if len(comparison.arms) > 1 else {}
    keys = [(shortened(name) + roles.get(name, ""), colour) for name, colour in colours.items()]
    if len(curves) > len(colours):
        keys.append((f"{len(curves) - len(colours)} more, with worse scores", _OTHERS))
    lines = [Line2D([], [], color=colour) for _, colour in keys]
    figure.legend(lines, [name for name, _ in keys], loc="outside lower center", ncols=2, fontsize=9)
    return figure
