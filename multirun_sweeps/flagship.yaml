# The flagship against its control and the candidates, at equal time and bytes. It compares packed scores.
defaults:
  - override /ttt: none
  - override /blend: none
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      experiment: record2135,flagship,candidates/normuon,candidates/lengths,candidates/mlp,candidates/wide
