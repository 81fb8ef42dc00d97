# Mamba's groups of B and C.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.mixers.M.groups: 1,2
