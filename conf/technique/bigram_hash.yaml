# @package _global_
# A table for hashed pairs of tokens, added to the embedding.
defaults:
  - override /model/embedding: bigram_hash
