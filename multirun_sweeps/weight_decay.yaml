# Muon's decay: the hybrid's, and the looped transformer's.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      optim.weight_decay: 0.04,0.085
