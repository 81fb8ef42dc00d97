# @package _global_
# The looped transformer's write-up, for FineWeb in the challenge's layout, fitted to the cap.
defaults:
  - override /data: shards
  - override /model: recurrent11
  - override /optim: recurrent11
  - override /train: recurrent11
  - override /quant: int6_int7embed_lqer
  - override /eval: windows
  - override /ttt: lora_phased
  - override /blend: bigram
  - _self_
data:
  train: data/datasets/fineweb10B_sp8192/fineweb_train_*.bin
  val: data/datasets/fineweb10B_sp8192/fineweb_val_*.bin
  tokenizer: data/tokenizers/fineweb_8192_bpe.model
quant:
  max_bytes: 15900000  # leaves room for the code
  calibration:
    sequences: 768
