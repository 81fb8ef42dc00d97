# The size of Mamba's state.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.mixers.M.state_size: 32,64,128
