# @package _global_
# The token table has half the model's width.
model:
  embedding_rank: ${share:${model.width},0.5}
