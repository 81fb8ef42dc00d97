# @package _global_
# SwiGLU in place of the squared ReLU, with as many hidden units, and so half again as many weights.
defaults:
  - override /model/mlp: swiglu
