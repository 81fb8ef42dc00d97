"""An arm is the runs that differ only in their seed: its figures, and how it differs from another."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from pgolf.report.frontier import SAME_SIZE
from pgolf.report.names import identity_without
from pgolf.report.stats import Difference, over_documents, over_seeds, record_p_value
from pgolf.runs.read import Run

_SAME_TIME = 0.05  # step times that differ by a smaller share are within the noise of timing


@dataclass(frozen=True, eq=False)
class Arm:
    name: str
    runs: list[Run]  # with those that have no final score

    @cached_property
    def by_seed(self) -> dict[str, Run]:
        """A seed that was run twice is no second sample, so the first run of it counts."""
        return {run.seed: run for run in reversed(self.runs) if run.final}

    @property
    def scores(self) -> dict[str, float]:
        return {seed: run.final_bpb for seed, run in self.by_seed.items()}

    @property
    def tried(self) -> int:
        return len({run.seed for run in self.runs})

    @property
    def scored(self) -> int:
        return len(self.by_seed)

    @property
    def mean_bpb(self) -> float:
        return statistics.mean(self.scores.values())

    @property
    def deviation_bpb(self) -> float | None:
        return statistics.stdev(self.scores.values()) if self.scored > 1 else None

    @property
    def trains(self) -> bool:
        """If not, its seeds share their weights, and move only such things as calibration."""
        return not any(run.settings.get("checkpoint") for run in self.runs)

    @property
    def scale(self) -> float | None:
        return self.mean("scale")

    @property
    def is_short(self) -> bool:
        return (self.scale or 1) < 1

    @property
    def is_timed(self) -> bool:
        """Whether it has a scale, and its steps follow from a timing."""
        return bool(self.scale) and "train.steps" not in self.runs[0].identity

    def mean(self, figure: str) -> float | None:
        """Of a field of `Result`, over the seeds that have it."""
        values = [value for run in self.by_seed.values() if (value := getattr(run.result, figure)) is not None]
        return statistics.mean(values) if values else None

    @cached_property
    def seconds(self) -> dict[str, float]:
        """Means over the seeds, by the kind of work."""
        runs = [run.seconds for run in self.by_seed.values()]
        return {work: statistics.mean(run[work] for run in runs if work in run) for work in runs[0]}

    def shares_inputs(self, control: "Arm") -> bool:
        """Whether they read the same text with the same tokenizer."""
        return len({run.result.inputs for arm in (self, control) for run in arm.by_seed.values()}) == 1

    def shares_weights(self, control: "Arm") -> bool:
        first, *others = *control.by_seed.values(), *self.by_seed.values()
        return all(_same_weights(first, other) for other in others)

    def shares_model(self, control: "Arm") -> bool:
        """Whether they quantize one checkpoint, or else models that were trained alike."""
        ours, theirs = (identity_without(arm.runs[0], "seed", "quant", "budget") for arm in (self, control))
        return self.shares_weights(control) or (bool(ours) and ours == theirs)

    def less(self, other: "Arm", sizes: np.ndarray) -> Difference:
        """`sizes` are the bytes of each document."""
        seeds = over_seeds(self.scores, other.scores)
        if self.shares_weights(other):
            documents = of_final_scores([*self.by_seed.values()], [*other.by_seed.values()], sizes)
            # Where seeds moved the calibration, a difference must stand out from both kinds of noise.
            return seeds if seeds.error and seeds.p_value > documents.p_value else documents
        if self.trains and other.trains:
            return seeds
        return Difference(seeds.mbpb, "seeds")  # a checkpoint is one sample of training, however often it is scored

    def unequal(self, control: "Arm") -> list[str]:
        """Such as "time +12%". At equal steps a slower or larger arm is flattered: the limits are seconds and bytes.

        A scaled arm whose steps follow from a timing has paid for its speed, but not for its size. Any other
        scaled arm has paid for neither, though rounding its batch may have changed its steps.
        """
        steps, control_steps = self.mean("steps"), control.mean("steps")
        if not (steps and control_steps) or (steps != control_steps and not self.scale):
            return []
        size = "artifact_bytes" if self.mean("artifact_bytes") and control.mean("artifact_bytes") else "parameters"
        times = [] if self.is_timed else [("step_ms", steps / control_steps, _SAME_TIME, "time")]
        found = []
        for figure, factor, least, noun in (*times, (size, 1, SAME_SIZE, "size")):
            ours, theirs = self.mean(figure), control.mean(figure)
            if ours and theirs and abs(excess := factor * ours / theirs - 1) > least:
                found.append(f"{noun} {excess:+.0%}")
        return found

    def record_test(self, rival_bpb: Sequence[float]) -> tuple[float | None, float | None]:
        """The win in nats per target, and its p. Both sides count this arm's targets, so tokenizers may differ."""
        size, targets = self.mean("val_bytes"), self.mean("val_targets")
        if not (rival_bpb and size and targets):
            return None, None
        nats_per_bpb = math.log(2) * size / targets
        ours, theirs = ([nats_per_bpb * bpb for bpb in scores] for scores in (self.scores.values(), rival_bpb))
        return statistics.mean(theirs) - statistics.mean(ours), record_p_value(ours, theirs) if self.trains else None


def of_final_scores(runs: list[Run], others: list[Run], sizes: np.ndarray) -> Difference:
    """The mean of `runs` less that of `others`, over documents."""
    ours, theirs = ([nats_of(run, [*run.scores][-1], sizes) for run in side] for side in (runs, others))
    return over_documents(np.mean(ours, axis=0) - np.mean(theirs, axis=0), sizes)


def nats_of(run: Run, stage: str, sizes: np.ndarray) -> np.ndarray:
    """By document, scaled so that over `sizes` they give the run's own bits per byte."""
    return run.documents[stage] * (sizes.sum() / run.documents["bytes"].sum())


def _same_weights(run: Run, other: Run) -> bool:
    """By the checkpoint's path, or else by every document's loss at the first stage."""
    checkpoints = run.settings.get("checkpoint"), other.settings.get("checkpoint")
    if all(checkpoints) and len({Path(str(checkpoint)) for checkpoint in checkpoints}) == 1:
        return True
    if not any(checkpoints):  # both trained, so the question is about training
        return False
    ours, theirs = (each.documents.get(each.result.stages[0].name, [math.nan]) for each in (run, other))
    return np.array_equal(ours, theirs)
