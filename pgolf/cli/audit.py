"""`pgolf audit`."""

from pgolf.audit.run import audit
from pgolf.cli.request import Request
from pgolf.errors import require
from pgolf.pipeline.inputs import reconfigured
from pgolf.system.progress import log, logging_to


def run(request: Request) -> None:
    job = request.job()
    assert job.stored
    config, checkpoint = job.config, reconfigured(job.stored, job.config)
    require(not config.logger, "the audit has no figures for a logger; leave logger out")
    with logging_to(job.folder / "audit.log"):
        findings, _ = audit(config, checkpoint)
        log.info(findings)
    require(not findings.broken, f"the audit failed: {', '.join(findings.broken)}")
