# @package _global_
# Spare bytes go to a wider model, of 45,833,189 parameters. Its step takes 31% longer, so short runs cannot judge it.
defaults: [/experiment/flagship, _self_]
model:
  width: 640
  mlp_expand: 3
  mixers:
    A: {heads: 10, kv_heads: 5}
