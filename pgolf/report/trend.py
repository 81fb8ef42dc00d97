"""Whether an idea will help at full size, from its differences from the control in shorter runs.

Many ideas lead, or lag, only early in training. So a difference must stand out at the largest scale that was run, must
not be on its way to zero, and must not come from speed, which is worth several times as much in a short run.
"""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import product
from typing import NamedTuple

from pgolf.report.arms import Arm
from pgolf.report.names import group_runs
from pgolf.report.stats import FALSE_CALLS, MOST_SEEDS, Difference, Verdict, judge
from pgolf.runs.read import Run

CANNOT_TELL = "cannot tell"
_FAILED, _DEVICES, _ONE_SEED, _ONE_SCALE = "a run failed", "unlike devices", "one seed", "one scale"
_SHRINKS, _MAY_SHRINK, _NOISE, _SPEED = "it shrinks", "it may shrink", "within noise", "it is speed"
_KEPT = 0.5  # the share of the largest scale's difference that must be left at full size
_LEAST_RATIO, _NEXT_RATIO = 2, 4  # between scales: closer ones show no slope, and the next to run is this much larger
_FEWEST_SEEDS = 3  # that are advised; two tell only a very large difference


@dataclass(frozen=True)
class Trend:
    differences: Mapping[float, Difference]  # by scale
    at_largest: Verdict
    speed_mbpb: float | None = None  # the part of that difference which more or fewer tokens explain

    @property
    def largest(self) -> float:
        return max(self.differences)

    @property
    def before(self) -> float | None:
        """The scale that gives the slope. A run at full size needs none."""
        if self.largest == 1:
            return None
        return max((scale for scale in self.differences if _LEAST_RATIO * scale <= self.largest), default=None)

    @property
    def line_mbpb(self) -> float | None:
        """At full size, on the line through the two largest scales against log compute. None if all may be noise."""
        is_seen = any(each.margin is not None and abs(each.mbpb) > each.margin for each in self.differences.values())
        if not (is_seen and self.before):
            return None
        last = self.differences[self.largest].mbpb
        slope = (last - self.differences[self.before].mbpb) / math.log(self.largest / self.before)
        return last + slope * math.log(1 / self.largest)

    @property
    def is_speed(self) -> bool:
        """Whether too little of the largest scale's difference would be left at equal tokens."""
        last = self.at_largest.difference.mbpb
        return bool(self.speed_mbpb and last and 1 - self.speed_mbpb / last < _KEPT)

    @property
    def doubt(self) -> str | None:
        """Why it gives no verdict."""
        last, line = self.at_largest.difference, self.line_mbpb
        if self.largest < 1 and not self.before:
            return _ONE_SCALE
        earlier = self.differences[self.before] if self.before else None
        if last.error is None or (earlier and earlier.error is None):
            return _ONE_SEED
        if line is not None and last.mbpb and line / last.mbpb < _KEPT:
            return _SHRINKS
        if self.at_largest.word == "not yet known":
            return _NOISE
        if self.is_speed:
            return _SPEED
        return _MAY_SHRINK if earlier and _may_have_halved(earlier, last) else None


def _may_have_halved(earlier: Difference, last: Difference) -> bool:
    """Whether noise could hide that. Short runs are often much noisier, and a line through one then checks nothing."""
    share = min(1, earlier.mbpb / last.mbpb)  # any more than that is in plain sight, and the line has judged it
    hidden = replace(earlier, mbpb=(1 / _KEPT - share) * last.mbpb)
    return hidden.p_value / 2 > FALSE_CALLS  # one-sided


def judge_trends(ideas: Sequence[Mapping[float, Difference]]) -> list[Trend]:
    """From each idea's differences by scale. They are judged at once, so that more ideas bring no more false calls."""
    verdicts = judge([differences[max(differences)] for differences in ideas])
    return [Trend(differences, verdict) for differences, verdict in zip(ideas, verdicts, strict=True)]


class Sweep(NamedTuple):
    scales: dict[float, str]  # each as it is to be typed
    seeds: list[str]

    def __str__(self) -> str:
        return f"scale={','.join(self.scales.values())} seed={','.join(self.seeds)}"


@dataclass(frozen=True)
class Idea:
    """The arms that differ only in their scale."""

    name: str
    runs: list[Run]  # with those that have no final score
    arms: Mapping[float, Arm]  # by scale
    control_name: str
    control_runs: list[Run]  # likewise
    controls: Mapping[float, Arm]
    trend: Trend

    @property
    def doubt(self) -> str | None:
        """A run that diverged is in no mean, and longer runs diverge more readily."""
        longest = (run for run in self.runs + self.control_runs if _stated_scale(run) >= self.trend.largest)
        if any({"diverged", "failed"} & {*run.marks} for run in longest):
            return _FAILED
        devices = {run.result.device for arm in self._compared if arm.is_timed for run in arm.by_seed.values()}
        return _DEVICES if len(devices) > 1 else self.trend.doubt  # a faster device gives its runs more steps

    @property
    def word(self) -> str:
        return CANNOT_TELL if self.doubt else self.trend.at_largest.word

    @property
    def epochs(self) -> float:
        """The most times that a run of it, or of the control beside it, read the training text."""
        return max(arm.mean("epochs") or 0 for arm in self._compared)

    @property
    def next_sweep(self) -> Sweep | None:
        """The cheapest that could settle the doubt, or else that confirms a gain. It includes what has been run."""
        if self.word == "worse" or self.doubt in (_FAILED, _DEVICES):
            return None
        scales = {at: str(arm.runs[0].invocation.given.get("scale", as_fraction(at))) for at, arm in self.arms.items()}
        largest = self.trend.largest
        needed = max(_FEWEST_SEEDS, self.trend.at_largest.seeds_needed or 0)
        more_seeds = [Sweep(scales, self._seeds(needed))] if needed <= MOST_SEEDS else []
        larger = 1 if self.word == "better" else min(1, _NEXT_RATIO * largest)
        longer = [Sweep(scales | {larger: as_fraction(larger)}, self._seeds(_FEWEST_SEEDS))] if largest < 1 else []
        against_noise = longer if self.trend.is_speed else more_seeds + longer  # seeds would only show that it is speed
        options = {_ONE_SEED: more_seeds, _NOISE: against_noise}.get(self.doubt or "", longer)
        return min(options, key=self.seconds_for, default=None)

    def seconds_for(self, sweep: Sweep) -> float:
        """Of the runs that it and the control still lack, one after another."""
        return sum(_seconds_for(sweep, side) for side in (self.arms, self.controls))

    @property
    def _compared(self) -> list[Arm]:
        return [side[scale] for side in (self.arms, self.controls) for scale in self.arms]

    def _seeds(self, least: int) -> list[str]:
        used = [*reversed([*self.arms[self.trend.largest].by_seed])]
        unused = [seed for seed in map(str, range(1, least + 1)) if seed not in used]
        return (used + unused)[: max(least, len(used))]


def _stated_scale(run: Run) -> float:
    """A run that fails in training leaves no result to read it from."""
    return float(Fraction(run.identity.get("scale", 0)))


def _seconds_for(sweep: Sweep, arms: Mapping[float, Arm]) -> float:
    """Training grows in proportion to the scale. Compiling, packing and scoring take as long at any."""
    longest = arms[max(arms)]
    training = longest.mean("train_seconds") or 0
    whole = statistics.mean(sum(stage.seconds for stage in run.result.stages) for run in longest.by_seed.values())
    done = {(scale, seed) for scale, arm in arms.items() for seed in arm.by_seed}
    lacking = set(product(sweep.scales, sweep.seeds)) - done
    return sum(whole - training + training * scale / max(arms) for scale, _ in lacking)


def find_ideas(runs: list[Run], controls: Iterable[Arm], verdicts: Mapping[Arm, Verdict]) -> list[Idea]:
    """`verdicts` compare arms with the control at their own scale."""
    groups = group_runs(runs, "seed", "scale")
    arms = {name: _by_scale(arm for arm in verdicts if arm.runs[0] in group) for name, group in groups.items()}
    arms = {name: own for name, own in arms.items() if own}
    trends = judge_trends([{scale: verdicts[arm].difference for scale, arm in own.items()} for own in arms.values()])
    by_scale = _by_scale(controls)
    control = next((name for name, group in groups.items() for arm in by_scale.values() if arm.runs[0] in group), "")
    return [
        Idea(name, groups[name], own, control, groups[control], by_scale, _with_speed(trend, own, by_scale))
        for (name, own), trend in zip(arms.items(), trends, strict=True)
    ]


def _with_speed(trend: Trend, arms: Mapping[float, Arm], controls: Mapping[float, Arm]) -> Trend:
    """Tokens are priced by what the control gained from them, between the two scales that give the slope."""
    if not trend.before:
        return trend
    arm, control = arms[trend.largest], controls[trend.largest]
    epochs, control_epochs = arm.mean("epochs"), control.mean("epochs")
    if not (epochs and control_epochs and arm.shares_inputs(control)):
        return trend
    slope = 1000 * (control.mean_bpb - controls[trend.before].mean_bpb) / math.log(trend.largest / trend.before)
    return replace(trend, speed_mbpb=slope * math.log(epochs / control_epochs))


def _by_scale(arms: Iterable[Arm]) -> dict[float, Arm]:
    return dict(sorted((arm.scale, arm) for arm in arms if arm.scale))


def as_fraction(scale: float) -> str:
    return str(Fraction(scale).limit_denominator())
