# @package _global_
# Muon's update is divided by a running size of each row.
optim:
  normuon_beta: 0.9
