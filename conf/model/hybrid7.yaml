# The published Mamba-3 hybrid: 25,159,984 parameters.
defaults:
  - /mixer@mixers.M: mamba3
  - /mixer@mixers.A: attention
  - _self_
_target_: pgolf.model.language_model.Architecture
vocab_size: 8192  # null follows the tokenizer
width: 512
layers: MMAMMAM   # a letter for each layer, from mixers
mlp_expand: 3
mlp_slope: 0.5    # of the leaky ReLU, before it is squared
skips: 2          # U-Net skips in use, innermost first; null for all
softcap: 30
embedding_std: 0.005
