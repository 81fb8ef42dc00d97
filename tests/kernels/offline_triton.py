"""Compile, for a GPU that is not there, exactly the kernels that a call would launch."""

import contextlib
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
