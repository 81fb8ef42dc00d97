import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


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
