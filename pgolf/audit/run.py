"""The whole audit of a checkpoint: its scoring and its files."""

import numpy as np

from pgolf.audit import audit_scoring, files
from pgolf.audit.subject import Subject
from pgolf.audit.verdicts import Findings
from pgolf.formats.checkpoint import Checkpoint
from pgolf.pipeline.config import Config
from pgolf.scoring.score import Score, Validation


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
