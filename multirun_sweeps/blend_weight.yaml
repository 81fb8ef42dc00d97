# The weight of the bigram counts.
defaults:
  - override /blend: bigram
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      blend.weight: 0.003,0.01,0.03,0.1
