"""The challenge's rules, checked by experiment on the real scoring path."""

import gc
from dataclasses import replace

import numpy as np

from pgolf.audit import blend_probes, model_probes
from pgolf.audit.scorers import RefusedPlan
from pgolf.audit.subject import Subject
from pgolf.audit.verdicts import Findings, Rule, Status, Verdict
from pgolf.scoring.score import Score
from pgolf.system.progress import log

_STRICT = "Order: strict. No target is scored with anything learned from later text."
_CUSTOMARY = (
    "Order: customary, not strict. TTT learns from later text before it scores earlier text, as lanes and documents "
    "sorted by length do; causal was checked in that declared order."
)
_FLOAT32_ROWS = 4  # times fewer at once: float32 has wider activations and fewer fused kernels


def audit_scoring(subject: Subject) -> tuple[Findings, Score | None]:
    """The verdicts on the four rules of scoring, and the score of the pass that was watched. All ranks take part."""
    findings, score = _audit(subject)
    doubts = {verdict.rule: verdict for verdict in findings.verdicts if verdict.status == Status.ROUNDING}
    if not doubts:
        return findings, score
    log.info(f"Auditing again in float32, to settle: {', '.join(doubts)}")
    again = _audit(_in_float32(subject.excerpt()))[0].verdicts
    verdicts = [verdict for verdict in findings.verdicts if verdict.status != Status.ROUNDING]
    verdicts += [new._replace(evidence=f"in float32: {new.evidence}") for new in again if new.rule in doubts]
    notes = [f"In bfloat16, rounding left {rule} open: {doubt.evidence}." for rule, doubt in doubts.items()]
    return Findings(verdicts, notes + findings.notes), score


def _in_float32(subject: Subject) -> Subject:
    """A blend has no part in a doubt, since it works in float64."""
    runtime = replace(subject.runtime, precision="float32", scan="auto", attention="auto", compile=False)
    rows = subject.context.batch or runtime.rows(subject.context.window)
    context = replace(subject.context, batch=max(1, rows // _FLOAT32_ROWS))
    return replace(subject, context=context, blend=None, runtime=runtime, is_excerpt=False)


def _audit(subject: Subject) -> tuple[Findings, Score | None]:
    gc.freeze()  # every pass collects garbage, and need not look through all of PyTorch for it
    try:
        return _experiments(subject)
    except RefusedPlan as error:
        unchecked = _not_checked("the scorer refuses the plan", "causal", "normalised", "score first")
        return Findings([Verdict("one pass", Status.FAIL, str(error)), *unchecked], []), None
    finally:
        gc.unfreeze()


def _experiments(subject: Subject) -> tuple[Findings, Score | None]:
    # Noise comes first. Should a cache outlive a fresh start, the text that it saw first is the one that exposes it.
    blends = blend_probes.variants(replace(subject, ttt=None))
    blend_noise = {name: blend_probes.noise(replace(subject, blend=each.blend)) for name, each in blends.items()}
    model_noise = model_probes.noise(subject)

    real = model_probes.RealPass.over(subject)
    probes = {name: blend_probes.BlendProbes(each, real.nats, real.hint_nats) for name, each in blends.items()}
    blended = {name: probe.run() for name, probe in probes.items()}
    final = blended["blend"][0] if blends else real.nats
    if not np.isfinite(final).all():
        unchecked = _not_checked("the score is not finite", "causal", "normalised", "score first")
        return Findings([real.one_pass, *unchecked], []), None

    (causal, score_first), strict = model_probes.cuts(real)
    verdicts = [real.one_pass, score_first, *_of("model", model_noise, causal, real.normalised)]
    for name, (nats, normalised) in blended.items():
        verdicts += _of(name, blend_noise[name], probes[name].cuts(nats), normalised)
    score = subject.text.score(final)
    return Findings(verdicts, [*sorted(subject.caveats), f"Score: {score}.", _STRICT if strict else _CUSTOMARY]), score


def _of(stage: str, noise: Verdict, causal: Verdict, normalised: Verdict) -> list[Verdict]:
    """Probabilities that add up to too much gain on noise as well, and that is then their fault."""
    if noise.status == normalised.status == Status.FAIL:
        noise = noise._replace(rule="normalised")
    return [each._replace(evidence=f"{stage}: {each.evidence}") for each in (causal, normalised, noise)]


def _not_checked(reason: str, *rules: Rule) -> list[Verdict]:
    return [Verdict(rule, Status.NOT_CHECKED, reason) for rule in rules]
