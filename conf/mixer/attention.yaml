_target_: pgolf.model.attention.Attention
heads: 8
kv_heads: 4
rope_base: 10000
query_gain: 1.5  # its initial value
value_silu: true
rope_channels: null  # of each head; null for all
exclude_self: false  # XSA
gate_scale: null     # turns on the sparse gate, and scales its logit
window: null         # a token sees at most so many before it
