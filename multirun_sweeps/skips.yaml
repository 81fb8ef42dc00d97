# The published two U-Net skips against all three.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.skips: 2,3
