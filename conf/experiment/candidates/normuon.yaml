# @package _global_
# The control, with NorMuon.
defaults:
  - /experiment/record2135
  - _self_
optim:
  normuon_beta: 0.9
