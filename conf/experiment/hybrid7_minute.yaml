# @package _global_
# hybrid7 for about a minute on one GPU. Give data.train, data.val and data.tokenizer.
defaults:
  - override /data: text
  - override /model: hybrid7
  - override /optim: demo
  - override /train: hybrid7
  - override /quant: int6_int8embed
  - override /eval: windows
  - override /ttt: chunk_sgd
  - _self_
train:
  steps: ${unless:${.seconds},600}
  seconds: null
  warmdown_steps: null
  warmdown_share: 0.5
  ema_decay: null
  qat_below: 0
tuned:  # read only by the choices that have these keys, so that any other can be swapped in
  train:
    batch_tokens: 131072
