"""`pgolf audit`."""

import numpy as np

from pgolf.checkpoint import Checkpoint
from pgolf.config import Config, Job
from pgolf.errors import require
from pgolf.pipeline import stored_model
from pgolf.progress import log, logging_to
from pgolf.scoring.audit import audit_scoring, files
from pgolf.scoring.audit.subject import Subject
from pgolf.scoring.audit.verdicts import Findings
from pgolf.scoring.score import Score, Validation


def run(job: Job) -> None:
    config, checkpoint = stored_model(job)
    require(not config.logger, "the audit has no figures for a logger; leave logger out")
    with logging_to(job.folder / "audit.log"):
        findings, _ = audit(config, checkpoint)
        log.info(findings)
    require(not findings.broken, f"the audit failed: {', '.join(findings.broken)}")


def audit(config: Config, checkpoint: Checkpoint, code_bytes: int | None = None) -> tuple[Findings, Score | None]:
    tokenizer = checkpoint.tokenizer
    assert tokenizer and config.eval
    text = Validation.read(config.data.tokens("val", tokenizer, config.cache), tokenizer, config.eval.max_docs)
    components = config.eval, config.ttt, config.blend, config.runtime
    subject = Subject(checkpoint.model, text, tokenizer.bos, *components, np.random.default_rng(config.seed))
    findings, score = audit_scoring(subject)
    of_files = [
        files.honest_bytes(text, tokenizer),
        files.disjoint_splits(config.data, tokenizer, config.cache),
        files.size(checkpoint.artifact_bytes, code_bytes),
    ]
    return Findings(findings.verdicts + of_files, findings.notes), score
