# @package _global_
# Spare bytes go to wider MLPs.
defaults: [candidates/decay, _self_]
model:
  mlp_expand: 6
