# Rounding to nearest, with an 8-bit embedding.
defaults: [rtn_int6, _self_]
rules:
  embedding: {tensors: embed, bits: 8}
