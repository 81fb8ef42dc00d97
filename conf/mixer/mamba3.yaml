_target_: pgolf.model.mamba.Mamba3
expand: 2           # inner width over the model's
head_size: 64
state_size: 64
groups: 1           # of B and C
rope_fraction: 0.5  # the share of the state's channels that rotate
chunk_size: 64      # changes speed, not results
