_target_: pgolf.model.attention.Attention
heads: 8
kv_heads: 4
rope_base: 10000
query_gain: 1.5  # its initial value
value_silu: true
