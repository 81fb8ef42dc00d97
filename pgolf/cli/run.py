"""`pgolf train`, `quantize`, `eval` and `import`."""

from pgolf.cli.request import Request
from pgolf.pipeline import job as pipeline


def run(request: Request) -> None:
    job = request.job()
    if "data.train" in request.given:  # even where it is not read, it tells what the model has seen
        job.config.data.check_splits(job.config.cache)
    pipeline.run(job)


def run_import(request: Request) -> None:
    pipeline.import_published(request.job(), request.checkpoint)
