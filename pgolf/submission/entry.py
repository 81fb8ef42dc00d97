"""What train_gpt.py runs, once it has unpacked its code."""

import os
import signal
import sys
from collections.abc import Iterable
from contextlib import nullcontext
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pgolf.config import Job
from pgolf.errors import UserError, require
from pgolf.launching import run_job
from pgolf.report.origin import Origin
from pgolf.submission.review import logging_for_review
from pgolf.submission.variables import with_variables

_USAGE = """\
usage: [VARIABLE=value ...] train_gpt.py [key=value ...]
variables: RUN_ID, DATA_PATH, TOKENIZER_PATH, VOCAB_SIZE, SEED, ITERATIONS, MAX_WALLCLOCK_SECONDS, TRAIN_BATCH_TOKENS
and TRAIN_LOG_EVERY
"""


def main(config: str, script: Path | None = None) -> None:
    """`script` is train_gpt.py, beside which its tokenizer lies."""
    arguments, record = sys.argv[1:], script.parent if script else Path()
    settings = {"out": f"runs/{datetime.now():%Y-%m-%d_%H-%M-%S_%f}", "resume": None} | yaml.safe_load(config)
    try:
        if {"-h", "--help"} & set(arguments):
            return print(_USAGE, training_job(settings).build().yaml, sep="\n")
        job = training_job(overridden(with_variables(settings, os.environ, record), arguments))
        first_rank = os.environ.get("RANK", "0") == "0"
        with logging_for_review(job, script.read_bytes()) if script and first_rank else nullcontext():
            run_job(job, "pgolf.pipeline:run", Origin())
    except (UserError, OSError, ModuleNotFoundError, OmegaConfBaseException) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt as interruption:
        sys.exit(128 + getattr(interruption, "number", signal.SIGINT))


def training_job(settings: dict[str, Any]) -> Job:
    return Job("train", settings, given=[], sweep=None, config_dirs=[])


def overridden(settings: dict[str, Any], overrides: Iterable[str]) -> Any:
    config = OmegaConf.create(settings)
    OmegaConf.set_struct(config, True)
    for override in overrides:
        require("=" in override, f"{override} is not key=value")
        try:
            config.merge_with_dotlist([override])
        except (OmegaConfBaseException, yaml.YAMLError) as error:
            raise UserError(f"{override} cannot be set: {str(error).splitlines()[0]}") from None
    return OmegaConf.to_container(config)
