"""The challenge's rules, checked by experiment on the real scoring path."""

import gc
from dataclasses import replace

import numpy as np

from pgolf.progress import log, progress
from pgolf.scoring.audit import order
from pgolf.scoring.audit.blend_probes import BlendProbes
from pgolf.scoring.audit.model_probes import ModelProbes
from pgolf.scoring.audit.replay import OtherPlan, Recording, RefusedPlan, Subject
from pgolf.scoring.audit.verdicts import Findings, Rule, Status, Verdict, worst
from pgolf.scoring.score import Score

_STRICT = "Order: strict. No target is scored with anything learned from later text."
_CUSTOMARY = (
    "Order: customary, not strict. TTT learns from later text before it scores earlier text, as lanes and documents "
    "sorted by length do; causal was checked in that declared order."
)


def audit_scoring(subject: Subject) -> tuple[Findings, Score | None]:
    """The verdicts on the four rules of scoring, and the score of the run that was watched."""
    findings, score = _audit(subject)
    doubts = {verdict.rule: verdict for verdict in findings.verdicts if verdict.status == Status.ROUNDING}
    if not doubts:
        return findings, score
    log.info(f"Auditing again in float32, to settle: {', '.join(doubts)}")
    float32 = replace(subject.runtime, precision="float32", scan="auto", attention="auto")
    again = _audit(replace(subject, runtime=float32))[0].verdicts
    verdicts = [verdict for verdict in findings.verdicts if verdict.status != Status.ROUNDING]
    verdicts += [new._replace(evidence=f"in float32: {new.evidence}") for new in again if new.rule in doubts]
    notes = [f"In bfloat16, rounding left {rule} open: {doubt.evidence}." for rule, doubt in doubts.items()]
    return Findings(verdicts, notes + findings.notes), score


def _audit(subject: Subject) -> tuple[Findings, Score | None]:
    try:
        recording = Recording(subject)
    except RefusedPlan as error:
        unchecked = _not_checked("the scorer refuses the plan", "causal", "normalised", "score first")
        return Findings([Verdict("one pass", Status.FAIL, str(error)), *unchecked], []), None
    device = subject.runtime.torch_device
    nats = recording.run()
    hint_nats = recording.hint_nats().to(device)
    blend = BlendProbes(subject, subject.blend, nats.to(device), hint_nats) if subject.blend else None
    final = blend.run().cpu() if blend else nats
    verdicts = [order.score_first(subject, recording), order.one_pass(recording)]
    if not final.isfinite().all():
        return Findings(verdicts + _not_checked("the score is not finite", "causal", "normalised"), []), None

    gc.freeze()  # every replay collects garbage, and need not look through all of PyTorch for it
    try:
        # A cheat shows best where a blend does most, or else where the model is surest.
        model = ModelProbes(subject, recording, ((final - nats).abs() if blend else -nats).numpy())
        verdicts += _probe(model, blend)
        if subject.ttt and recording.strictly_ordered and (np.diff(recording.turn) < 0).any():
            recording.learner.remembers = model.remembers
    finally:
        gc.unfreeze()
    score = subject.text.score(final.numpy())
    return Findings(verdicts, [f"Score: {score}.", _STRICT if recording.strictly_ordered else _CUSTOMARY]), score


def _probe(model: ModelProbes, blend: BlendProbes | None) -> list[Verdict]:
    of_model: list[Verdict] = []
    chunks = model.recording.probed
    with progress("Probing") as advance:
        for done, chunk in enumerate(chunks, 1):
            try:
                of_model += model.probe(chunk)
            except OtherPlan:
                of_model += _not_checked("the order of scoring depends on the tokens", "causal", "normalised")
            advance(done / len(chunks))
    if not of_model:
        return _not_checked("the text is too short to probe", "causal", "normalised")
    return worst("model", of_model) + (blend.verdicts(model.rows) if blend else [])


def _not_checked(reason: str, *rules: Rule) -> list[Verdict]:
    return [Verdict(rule, Status.NOT_CHECKED, reason) for rule in rules]
