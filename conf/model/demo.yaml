# A hybrid that learns something in a minute on a CPU.
defaults: [hybrid7, _self_]
vocab_size: null
width: 96
layers: MAM
skips: null
mixers:
  M: {head_size: 32, state_size: 16, chunk_size: 32}
  A: {heads: 4, kv_heads: 2}
