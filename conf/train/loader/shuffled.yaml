# All windows of all shards, in a random order.
_target_: pgolf.data.loaders.Shuffled
seed: ${seed}
