# @package _global_
# record2135, packed by waterfill. For 8 H100s (nproc=8) and FineWeb. The candidates build on it.
defaults:
  - record2135
  - override /quant: flagship
  - _self_
