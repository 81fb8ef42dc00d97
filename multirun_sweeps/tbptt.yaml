# With and without state carried from step to step.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      train.tbptt: false,true
