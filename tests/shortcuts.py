"""What makes a command cheap inside a test. Tests that start a script or the `pgolf` command do without."""

import functools
import io
import multiprocessing
import os
import pickle
import re
import sys
from contextlib import contextmanager
from multiprocessing.context import ForkServerContext, ForkServerProcess
from multiprocessing.reduction import DupFd
from pathlib import Path
from unittest import mock

import omegaconf.base
import torch
from hydra._internal.hydra import Hydra
from omegaconf import OmegaConf

_load, _get_mode = OmegaConf.load, Hydra.get_mode
_parse_interpolation = functools.cache(omegaconf.base.parse)
_MAY_SET_THE_MODE = re.compile(r"[+~]*(sweep|hydra)|-")  # nothing in conf/ sets it; a user's --config-dir may


@contextmanager
def quick_hydra():
    """Parse each text once, and compose once where Hydra would first compose only to learn that this is no sweep."""
    with (
        mock.patch.object(OmegaConf, "load", _load_once),
        mock.patch.object(omegaconf.base, "parse", _parse_interpolation),
        mock.patch.object(Hydra, "get_mode", _mode),
    ):
        yield


def _load_once(file):
    if isinstance(file, str | Path):
        return pickle.loads(_parsed(Path(file).read_text("utf-8")))
    return pickle.loads(_parsed(file.read()))


@functools.cache
def _parsed(text):
    return pickle.dumps(_load(io.StringIO(text)))


def _mode(hydra, config_name, overrides):
    if any(map(_MAY_SET_THE_MODE.match, sys.argv[1:])):
        return _get_mode(hydra, config_name, overrides)
    return None


@contextmanager
def warm_processes():
    """Ranks and arms are forks of one server that has done the imports, and so start seconds sooner."""
    multiprocessing.set_forkserver_preload(["torch._dynamo", "pgolf.cli.launching", "pgolf.pipeline.job"])
    with mock.patch.object(multiprocessing, "get_context", lambda method=None: _WarmContext()):
        yield


class _WarmProcess(ForkServerProcess):
    """As a spawned process would, it has the environment and output of its parent, not those of the server."""

    def __getstate__(self):
        return vars(self) | {"environment": dict(os.environ), "outputs": {1: DupFd(1), 2: DupFd(2)}}

    def run(self):
        os.environ.clear()
        os.environ.update(self.environment)
        if "OMP_NUM_THREADS" in os.environ:
            torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
        for number, output in self.outputs.items():
            os.dup2(output.detach(), number)
        super().run()


class _WarmContext(ForkServerContext):
    Process = _WarmProcess
