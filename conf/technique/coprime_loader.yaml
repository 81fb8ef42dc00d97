# @package _global_
# A batch mixes several shards, and walks each with a stride.
defaults:
  - override /train/loader: coprime
