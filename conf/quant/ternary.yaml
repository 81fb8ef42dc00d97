# For a model that was trained with ternary weights: see technique=ternary.
defaults: [{encoding: ternary}, _self_]
_target_: pgolf.quant.ternary.Ternary
other_bits: 8  # of the matrices outside the layers, such as the embedding
coder: lzma    # zlib, lzma or brotli
calibration: null
max_bytes: null
