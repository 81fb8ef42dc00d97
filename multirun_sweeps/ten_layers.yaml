# Seven layers against ten at expand 1.5.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: hybrid7,hybrid10
