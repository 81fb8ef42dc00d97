defaults:
  - common
  - data: text
  - model: hybrid7
  - train: hybrid7  # only train.window is stored
  - _self_
  - override hydra/job_logging: none

checkpoint: null  # the published weights, .pt or .safetensors
