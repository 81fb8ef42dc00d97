# A batch mixes several shards, and each is walked with a stride of its own.
_target_: pgolf.data.loaders.Coprime
seed: ${seed}
mixed: [8, 64]        # shards in a batch, at first and at last
exponent: [0.9, 0.5]  # a shard's weight is its unused windows to this power
steps: 1800           # from first to last
