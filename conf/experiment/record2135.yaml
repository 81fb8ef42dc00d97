# @package _global_
# The best record, published at 1.05651 bpb, for 8 H100s (nproc=8) and FineWeb.
defaults:
  - recurrent11_caseops
  - override /blend: tilt
  - _self_
optim:
  matrix_lr: 0.028
train:
  seconds: 593  # the rest is for calibration
eval:
  span: 2560
tuned:  # read only by the choices that have these keys, so that any other can be swapped in
  quant:
    calibration: {sequences: 1536}
    lqer: {group: 32}
  ttt:
    context: 2560
    adapters: [q, v, o, mlp, head]
    lr: 8.0e-5
    weight_decay: 2.0
    phases: 1
    global_row: 2560
