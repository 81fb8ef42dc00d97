# Optuna searches the learning rates of the matrices and the embedding. It needs pgolf's `search` extra.
defaults:
  - override /hydra/sweeper: optuna
hydra:
  mode: MULTIRUN
  sweeper:
    n_trials: 20
    n_jobs: 1  # so that each trial is chosen from the scores of all before it
    sampler:
      seed: 0              # the same command then asks for the same trials, and finds those that it has run
      n_startup_trials: 5  # these are drawn at random
    params:
      optim.matrix_lr: tag(log, interval(0.005, 0.1))
      optim.embedding_lr: tag(log, interval(0.01, 0.5))
