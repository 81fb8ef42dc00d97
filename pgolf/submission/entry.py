"""What train_gpt.py runs, once it has unpacked its code."""

import os
import signal
import sys
from collections.abc import Iterable
from datetime import datetime
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pgolf.config import Job
from pgolf.errors import UserError, require
from pgolf.launching import run_job
from pgolf.report.origin import Origin


def main(config: str) -> None:
    arguments, seed = sys.argv[1:], [f"seed={os.environ['SEED']}"] if "SEED" in os.environ else []
    settings = {"out": f"runs/{datetime.now():%Y-%m-%d_%H-%M-%S_%f}", "resume": None} | yaml.safe_load(config)
    try:
        if {"-h", "--help"} & set(arguments):
            print(f"usage: [SEED=N] train_gpt.py [key=value ...]\n\n{training_job(settings).build().yaml}")
        else:
            run_job(training_job(overridden(settings, seed + arguments)), "pgolf.pipeline:run", Origin())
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
