# The share of Mamba's state that rotates.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.mixers.M.rope_fraction: 0.5,1.0
