# @package _global_
# The layers' matrices are trained and packed as ternary weights, with no decay, EMA or other rounding.
defaults:
  - /model/weights: ternary
  - _self_
  - override /quant: ternary
optim:
  weight_decay: 0
train:
  ema_decay: null
  qat_below: 0
