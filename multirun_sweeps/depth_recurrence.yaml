# With and without two layers run twice.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.loop: 'null,[1,2]'
      model.loop_passes: 2
