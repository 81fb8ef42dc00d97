# The gap against the size of the file. For a model of another size, give your own list as quant.max_bytes.
defaults:
  - override /quant: waterfill
hydra:
  mode: MULTIRUN
  sweep:
    subdir: ${hydra.job.num}_${quant.max_bytes}
  sweeper:
    params:
      quant.max_bytes: 8000000,10000000,11000000,12900000,15900000
