"""The command line. Hydra and OmegaConf end here."""

from pgolf.cli.commands import main, run_command

__all__ = ["main", "run_command"]
