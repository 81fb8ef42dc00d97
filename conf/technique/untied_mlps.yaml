# @package _global_
# For a model with a loop: each repeat visit has an MLP of its own.
model:
  untie_mlps: true
