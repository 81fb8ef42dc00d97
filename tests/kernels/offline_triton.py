"""Kernels without a GPU: compiled for one that is not there, or interpreted."""

import contextlib
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

from triton.backends.compiler import GPUTarget
from triton.runtime import jit


@contextlib.contextmanager
def compiling_for(capability):
    """Launches inside compile and do not run. Yields their compiled kernels by name."""
    kernels, launch = {}, jit.JITFunction.run

    def compile_only(self, *args, grid, warmup, **options):
        kernels[self.__name__] = launch(self, *args, grid=grid, warmup=True, **options)

    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",  # only a key of Triton's caches
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    with (
        mock.patch.object(jit, "driver", SimpleNamespace(active=driver)),
        mock.patch.object(jit.JITFunction, "run", compile_only),
    ):
        yield kernels


def run_interpreted(test_file):
    """Triton decides on import whether it interprets, so that takes a process of its own."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", test_file]
    return subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
