"""train_gpt.py: a run's config, and the code that it needs."""

import base64
import bz2
import json
import os
import re
import subprocess
import sys
import tempfile
from importlib.metadata import packages_distributions, version
from pathlib import Path
from typing import NamedTuple

import yaml

from pgolf.errors import require
from pgolf.formats.loading import TOKENIZER
from pgolf.model.attention import Attention
from pgolf.pipeline.config import GROUPS, RUNTIME_KEYS, Config
from pgolf.submission.code import holds_libraries, needed_code
from pgolf.submission.components import Registry, targets_in

SCRIPT = "train_gpt.py"

# Real files, because Triton reads its kernels' source. Each rank has its own, so none waits for or spoils another's.
_TEMPLATE = '''\
# Trains, quantizes and scores. To read the code: python -c "import train_gpt; train_gpt.unpack('source')"
import base64, bz2, json, pathlib, sys, tempfile

CONFIG = """
{config}"""
CODE = "{code}"


def unpack(folder):
    for name, text in json.loads(bz2.decompress(base64.b85decode(CODE))).items():
        path = pathlib.Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        unpack(folder)
        sys.path.insert(0, folder)
        from pgolf.submission.entry import main

        main(CONFIG, pathlib.Path(__file__).absolute())
'''
_ENTRY = "pgolf.submission.entry.main"
_PLACE = {"nproc": 1, "logger": None}  # not the first machine's

# The organisers' image has these. A version would make pip replace its torch, or what that or its Triton relies on.
_IN_THE_IMAGE = re.compile(
    r"torch|filelock|fsspec|jinja2|markupsafe|mpmath|networkx|setuptools|sympy|typing.extensions"
    r"|numpy|huggingface.hub|datasets|kernels|tiktoken|tqdm",
    re.IGNORECASE,
)
_WITH_TORCH = re.compile(r"(pytorch.)?triton|nvidia.*", re.IGNORECASE)  # which brings the builds that suit it


class Script(NamedTuple):
    content: bytes
    requirements: list[str]


def build_script(config: Config, registry: Registry) -> Script:
    keys = {*GROUPS, *RUNTIME_KEYS, "seed"}  # a user's own keys have been resolved
    settings = {key: value for key, value in config.plain.items() if key in keys} | _PLACE
    if config.data.tokenizer:
        settings["data"] = config.plain["data"] | {"tokenizer": TOKENIZER}  # the copy in the record folder
    stored, upstream = registry.stored_by(config), config.runtime.scan == "mamba_ssm"
    unused = ["wandb"] if upstream else ["wandb", "pgolf.kernels.scan.upstream"]
    if all(type(config.model.mixers[letter]) is Attention for letter in config.model.layers):
        unused.append("pgolf.kernels.scan.fused.ops")
    code = needed_code([_ENTRY, *targets_in(settings), *stored.values()], without=unused)
    files = code.files | {f"conf/{name}": yaml.safe_dump({"_target_": target}) for name, target in stored.items()}
    packed = bz2.compress(json.dumps(files).encode())  # 4% smaller than LZMA makes this code
    text = yaml.safe_dump(settings, sort_keys=False, default_flow_style=None, width=120)
    quoted = text.replace("\\", "\\\\").replace('"', '\\"')
    content = _TEMPLATE.format(config=quoted, code=base64.b85encode(packed).decode())
    return Script(content.encode(), _requirements(code.libraries | ({"mamba_ssm"} if upstream else set())))


def check_alone(script: Script) -> None:
    """Have it build its components with none of the user's code in reach. Imports cannot all be seen in the source."""
    libraries = (entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if holds_libraries(Path(entry)))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(os.path.realpath(entry) for entry in libraries)}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, SCRIPT).write_bytes(script.content)
        command = sys.executable, SCRIPT, "--help"
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    cause = done.stderr.rpartition("Error: ")[2].strip()
    failure = f"{SCRIPT} does not start on its own, with only the modules that import statements name: {cause}"
    require(done.returncode == 0, failure)


def _requirements(libraries: set[str]) -> list[str]:
    providers = packages_distributions()
    names = {name for library in libraries for name in providers.get(library, [])}
    return sorted((_requirement(name) for name in names if not _WITH_TORCH.fullmatch(name)), key=str.lower)


def _requirement(name: str) -> str:
    """A build's label, such as +cu130, is not on PyPI."""
    return name if _IN_THE_IMAGE.fullmatch(name) else f"{name}=={version(name).partition('+')[0]}"
