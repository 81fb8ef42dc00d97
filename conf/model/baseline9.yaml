# The challenge's starter model: 17,059,912 parameters.
defaults: [hybrid7, _self_]
vocab_size: 1024
layers: AAAAAAAAA
mlp_expand: 2
mlp_slope: 0
skips: null
init: uniform
mixers:
  A: {value_silu: false}
