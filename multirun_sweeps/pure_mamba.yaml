# No attention, at longer windows.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.layers: MMMMMMM
      train.window: 4096,8192,16384
