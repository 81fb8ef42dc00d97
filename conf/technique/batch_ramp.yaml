# @package _global_
# By thirds of the run, a step has a half, one, and one and a half batches, at a rising rate.
train:
  batch_schedule:
    - [0, "${share:${train.batch_tokens},0.5}", 1]
    - [0.3333, "${train.batch_tokens}", 1.52]
    - [0.6666, "${share:${train.batch_tokens},1.5}", 1.73]
