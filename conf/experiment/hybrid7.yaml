# @package _global_
# The published recipe, for 8 H100s (nproc=8) and FineWeb in the challenge's layout.
defaults:
  - override /data: shards
  - override /model: hybrid7
  - override /optim: hybrid7
  - override /train: hybrid7
  - override /quant: int6_int8embed
  - override /eval: stateful_overlap
  - override /ttt: chunk_sgd
  - _self_
data:
  train: data/datasets/fineweb10B_sp8192/fineweb_train_*.bin
  val: data/datasets/fineweb10B_sp8192/fineweb_val_*.bin
  tokenizer: data/tokenizers/fineweb_8192_bpe.model
eval:
  temperature: 0.9
