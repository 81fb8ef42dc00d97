# @package _global_
# record2014's rising lengths. At full size they gained 0.96 mBPB, together with smaller chunks in TTT.
defaults: [/experiment/flagship, _self_]
model:
  segment: 3072
train:
  length_schedule:
    - [0, 1024]
    - [0.1, 2048]
    - [0.7, 3072]
  rewarm_steps: 32
eval:
  span: 3072
