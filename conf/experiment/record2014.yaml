# @package _global_
# Published at 1.05759 bpb, for 8 H100s (nproc=8) and FineWeb. Its AWQ-lite is left out.
defaults:
  - recurrent11_caseops
  - _self_
model:
  mixers:
    A: {query_gain: 5.25}
train:
  length_schedule: [[0, 1024], [0.1, 2048], [0.7, 3072]]
  rewarm_steps: 32
eval:
  span: 3072
tuned:  # read only by the choices that have these keys, so that any other can be swapped in
  model:
    segment: 3072
  ttt:
    context: 3072
    documents: 24
    adapters: [k, o, mlp, head]
    short_chunks: [[256, 8], [2000, 24]]
    lr: 7.5e-5
    phases: 1
    global_row: 3072
