# @package _global_
# Spare bytes go to wider MLPs. At full size and equal time, ratio 4 beat ratio 3 by 10.2 mBPB.
defaults: [/experiment/flagship, _self_]
model:
  mlp_expand: 6
