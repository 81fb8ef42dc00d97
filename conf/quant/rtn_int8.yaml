# The challenge's baseline.
defaults: [rtn_int6, _self_]
bits: 8
coder: zlib
