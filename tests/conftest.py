import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from tiny import TINY, command, write_corpus

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")
gc.set_threshold(100_000)  # Hydra and Dynamo make objects by the million, and each collection walks all of PyTorch's


def pytest_make_parametrize_id(val, argname):
    """Workers must agree on the tests' names, and a file's bytes may hold the time, as gzip's do."""
    return argname if isinstance(val, bytes) else None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def reference():
    if "PGOLF_REFERENCE_DIR" not in os.environ:
        pytest.skip("PGOLF_REFERENCE_DIR does not name the folder of golden vectors, reference weights and corpus")
    return Path(os.environ["PGOLF_REFERENCE_DIR"]).resolve()


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """No test reads the user's caches or credentials, or contacts W&B."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("XDG_CACHE_HOME", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
            patch.setenv(name, str(home))
        patch.setenv("NETRC", str(home / "netrc"))
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.delenv("WANDB_API_KEY", raising=False)
        yield


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """The overrides that name a small text."""
    return write_corpus(tmp_path_factory.mktemp("corpus"))


@pytest.fixture(scope="session")
def trained(corpus, tmp_path_factory):
    """The folder of a tiny run through every stage."""
    folder = tmp_path_factory.mktemp("trained")
    command("train", *TINY, *corpus, out=folder)
    return folder
