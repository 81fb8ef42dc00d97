# @package _global_
# Spare bytes go to three more layers.
defaults: [candidates/decay, _self_]
model:
  layers: AAAAAAAAAAAAAA
  loop: [4, 6]
  lanes_from: 10
