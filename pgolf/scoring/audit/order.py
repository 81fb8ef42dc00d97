"""Score first and one pass: when losses are written down, and how often."""

from dataclasses import dataclass, replace

from torch import Tensor

from pgolf.model.language_model import LanguageModel
from pgolf.runtime import Runtime
from pgolf.scoring.audit.model_probes import EXACT
from pgolf.scoring.audit.replay import Recording, Subject
from pgolf.scoring.audit.verdicts import Status, Verdict
from pgolf.scoring.contexts import Context
from pgolf.scoring.learner import Adaptation, Learner
from pgolf.scoring.score import Validation
from pgolf.scoring.scorer import Scorer

_ROUNDING_FACTOR = 2  # two paths may each be as far from float32 as the frozen one is


def one_pass(recording: Recording) -> Verdict:
    writes = recording.writes[:-1]
    if not len(wrong := (writes != 1).nonzero()):
        return Verdict("one pass", Status.PASS, f"each of the {len(writes):,} losses was written down once")
    first = int(wrong[0])
    evidence = f"target {first:,} was scored {int(writes[first])} times; {len(wrong):,} targets were not scored once"
    return Verdict("one pass", Status.FAIL, evidence)


def score_first(subject: Subject, recording: Recording) -> Verdict:
    """The first window decides. Others of its chunk have text before them, which SLOT and its like may fit."""
    if not subject.ttt:
        return Verdict("score first", Status.NOT_CHECKED, "there is no TTT, so nothing is trained")
    (first, *others), *later = recording.plan
    frozen = _first_chunk(subject, recording.plan)[recording.positions(0)]
    gaps, tolerance, part = (recording.losses[0] - frozen).abs(), EXACT, "chunk"
    if not gaps.max() <= EXACT:
        exact = _first_chunk(replace(subject, runtime=Runtime("cpu")), [[first], others, *later])
        rounding = (exact[first.first : first.end] - frozen[: first.targets]).abs().mean()
        gaps, tolerance, part = gaps[: first.targets], EXACT + _ROUNDING_FACTOR * float(rounding), "window"
    evidence = (
        f"the first {part}'s {len(gaps):,} losses differ from the frozen model's by {gaps.mean():.2g} nats on average "
        f"(tolerance {tolerance:.2g})"
    )
    return Verdict("score first", Status.of_gap(float(gaps.mean()), tolerance), evidence)


def _first_chunk(subject: Subject, chunks: list) -> Tensor:
    scorer = Scorer(subject.model, subject.text, subject.context, _Frozen(chunks), subject.runtime)
    scorer.step()
    return scorer.nats[0].cpu()


@dataclass(frozen=True)
class _Frozen(Adaptation):
    """No learning, in the windows that a learner chose."""

    chunks: list

    def start(self, model: LanguageModel, text: Validation, context: Context, runtime: Runtime) -> Learner:
        return Learner(model.for_runtime(runtime), context, self.chunks)
