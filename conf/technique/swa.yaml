# @package _global_
# The mean of late snapshots, in place of the EMA.
defaults:
  - override /train/averaging: swa
train:
  averaging:
    every: ${share:${least:${train.steps},1250},0.04}  # 50 steps, or 4% of a shorter run
