"""The same as `pgolf train`. Run it with --help for the settings."""

from pgolf.cli import run_command

if __name__ == "__main__":
    run_command("train")
