# @package _global_
# The matrices' weight decay falls to half over the last 30% of the run.
defaults:
  - override /optim/decay_schedule: late_half
