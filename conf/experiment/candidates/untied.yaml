# @package _global_
# Spare bytes go to an MLP for each visit to a looped layer.
defaults: [candidates/decay, _self_]
model:
  untie_mlps: true
