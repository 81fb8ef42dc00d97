# The size of Mamba's heads.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.mixers.M.head_size: 32,64,128
