# @package _global_
# The challenge's starter, for FineWeb in the challenge's layout.
defaults:
  - override /data: shards
  - override /model: baseline9
  - override /optim: baseline9
  - override /train: baseline9
  - override /quant: rtn_int8
  - override /eval: windows
  - override /ttt: none
  - _self_
data:
  train: data/datasets/fineweb10B_sp1024/fineweb_train_*.bin
  val: data/datasets/fineweb10B_sp1024/fineweb_val_*.bin
  tokenizer: data/tokenizers/fineweb_1024_bpe.model
