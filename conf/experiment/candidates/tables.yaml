# @package _global_
# Spare bytes go to hashed bigrams and value embeddings.
defaults:
  - candidates/decay
  - override /model/embedding: bigram_hash
  - _self_
model:
  value_layers: [9, 10]
