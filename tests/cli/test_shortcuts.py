"""The tests' quick Hydra composes what the real one does."""

import pytest
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf
from shortcuts import quick_hydra

from pgolf.formats.registry import ROOT


@pytest.mark.slow
def test_a_config_is_the_same_with_and_without_the_caches():
    def composed(*values):
        with initialize_config_dir(str(ROOT / "conf"), version_base="1.3"):
            config = compose("train", ["experiment=record2135", "ttt=slot", *values], return_hydra_config=True)
        return OmegaConf.to_container(config)

    values = "seed=5", "~train.log_every", "model.mixers.A={heads:2}"
    with quick_hydra():
        composed("+left_behind=1", "ttt.lr=7")
        quick = composed(*values)
    assert quick == composed(*values)
