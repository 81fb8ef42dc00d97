# From no attention layer to three.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.layers: MMMMMMM,MMMAMMM,MMAMMAM,MAMAMAM
