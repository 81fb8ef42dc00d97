# @package _global_
# Windows are read in a random order.
defaults:
  - override /train/loader: shuffled
