# The scan's chunk. Only scan=chunked reads it: the kernels choose their own.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      scan: chunked
      model.mixers.M.chunk_size: 32,64,128
