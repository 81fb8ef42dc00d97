"""The `pgolf` command, and the three scripts."""

import json
import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pgolf.errors import UserError, require
from pgolf.registry import ROOT

COMMANDS = {
    "train": "train a model, quantize it and score it",
    "quantize": "quantize checkpoint=PATH and score it",
    "eval": "score checkpoint=PATH",
    "import": "convert a published script's weights, checkpoint=PATH model=NAME",
}


def main() -> None:
    command = sys.argv[1] if len(sys.argv) > 1 else None
    if command not in COMMANDS:
        lines = [f"  {name:10}{summary}" for name, summary in COMMANDS.items()]
        usage = "\n".join(["usage: pgolf COMMAND [key=value ...]", "", *lines, "", "COMMAND --help lists the keys."])
        if command in ("-h", "--help"):
            return print(usage)
        sys.exit(usage)
    del sys.argv[1]
    run_command(command)


def run_command(command: str) -> None:
    for file in (ROOT / "multirun_sweeps").glob("*.yaml"):
        ConfigStore.instance().store(group="sweep", name=file.stem, node=OmegaConf.load(file), package="_global_")

    @hydra.main(version_base="1.3", config_path=str(ROOT / "conf"), config_name=command)
    def job(config: DictConfig) -> float | None:
        return _run_job(command, config)

    os.environ["HYDRA_FULL_ERROR"] = "1"  # or Hydra prints a traceback itself, and exits
    try:
        job()
    except (UserError, OSError, HydraException, OmegaConfBaseException) as error:
        sys.exit(f"Error: {_message(error)}")
    except KeyboardInterrupt:
        sys.exit(130)


def _run_job(command: str, config: DictConfig) -> float | None:
    """Returns the score, which is what Hydra's search plug-ins minimise."""
    import torch

    from pgolf import pipeline, ranks
    from pgolf.config import Job
    from pgolf.report.results import RESULT

    hydra_config = HydraConfig.get()
    sweeping = hydra_config.mode == RunMode.MULTIRUN
    folder = Path(hydra_config.runtime.output_dir)
    settings: Any = OmegaConf.to_container(config)
    job = Job(
        command,
        settings,
        given=[override.partition("=")[0].lstrip("+~") for override in hydra_config.overrides.task],
        sweep=Path(hydra_config.sweep.dir).absolute() if sweeping else None,
        config_dirs=[Path(source.path) for source in hydra_config.runtime.config_sources if source.schema == "file"],
    ).in_folder(folder)
    try:
        nproc, cuda = job.launch.nproc, job.runtime.cuda
        if ranks.launched_outside():
            # Hydra moves a rank that fails on to the next arm, where its sums would mix with the others'.
            require(not sweeping, "a sweep cannot run under torchrun; use nproc= instead")
            require(nproc == 1, "torchrun has already started the ranks; leave nproc out")
        gpus = torch.cuda.device_count()
        require(not cuda or nproc <= gpus, f"nproc={nproc}, but there are {gpus} GPUs; device=cpu runs ranks on CPUs")
        ranks.launch(partial(pipeline.run, job), nproc, cuda)
    except Exception as error:
        if sweeping:  # Hydra goes on with the other arms, and in the end raises only the first failure
            print(f"{folder.name} failed: {error}", file=sys.stderr)
        raise
    return json.loads((folder / RESULT).read_bytes()).get("val_bpb") if (folder / RESULT).exists() else None


def _message(error: Exception) -> str:
    """Hydra follows its messages with the search path, and with advice to add a misspelled key."""
    return str(error).partition("Config search path")[0].partition("To append to your config")[0].strip()
