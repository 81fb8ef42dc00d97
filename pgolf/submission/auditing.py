"""The audit of a seed's artifact, which must also give the score that is claimed for it."""

import math
from collections.abc import Sequence

from pgolf.commands.audit import audit
from pgolf.config import Config
from pgolf.errors import require
from pgolf.progress import log
from pgolf.quant.artifact import CAP, within_cap
from pgolf.submission.entry import overridden, training_job
from pgolf.submission.seeds import Seed

# Where things are, and how much is looked at. Any other key would audit something that is not submitted.
_MAY_CHANGE = "data.train", "data.val", "data.folder", "cache", "device", "eval.max_docs"
_SCORE_TOLERANCE = 0.001  # relative: another device rounds otherwise, and TTT on a GPU does not repeat exactly


def check_overrides(config: Config, overrides: Sequence[str]) -> None:
    for override in overrides:
        require(override.partition("=")[0] in _MAY_CHANGE, f"--audit takes {', '.join(_MAY_CHANGE)}, not {override}")
    training_job(overridden(config.plain, overrides)).build()


def check_size(seed: Seed, code_bytes: int) -> None:
    """The audit would find this too, but only after all its scoring."""
    total = seed.artifact_bytes + code_bytes
    room = round(CAP - code_bytes - 1000, -3)  # the advice itself lengthens the script's config
    require(
        within_cap(total),
        f"it has {total:,} bytes with the code, and the cap is {CAP:,}; quant.max_bytes={room} leaves room",
    )


def audit_seed(seed: Seed, code_bytes: int, overrides: Sequence[str]) -> str:
    """The verdicts, if none is a failure."""
    log.info(f"Auditing {seed.run.folder}")
    settings = seed.config.plain
    if folder := getattr(seed.checkpoint.data, "folder", None):  # FineWeb's, where the run found it
        settings = settings | {"data": settings["data"] | {"folder": folder}}
    config = training_job(overridden(settings, overrides)).build()
    findings, score = audit(config, seed.checkpoint, code_bytes)
    log.info(f"{findings}\n")
    require(not findings.broken, f"the audit failed: {', '.join(findings.broken)}")
    require(score, "the audit found no finite score")
    assert score and seed.final.val_bpb is not None
    require(
        score.partial or math.isclose(score.bpb, seed.final.val_bpb, rel_tol=_SCORE_TOLERANCE),
        f"it scored {seed.final.val_bpb:.5f} bpb, and now {score.bpb:.5f}; the code, text or artifact has changed",
    )
    return "\n".join([*(f"Audited with {override}" for override in overrides), str(findings)])
