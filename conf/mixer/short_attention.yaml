# The model's attention, A, with a window. Give it a letter: +mixer@model.mixers.S=short_attention
_target_: pgolf.model.attention.Attention
window: 512
heads: ${..A.heads}
kv_heads: ${..A.kv_heads}
rope_base: ${..A.rope_base}
query_gain: ${..A.query_gain}
value_silu: ${..A.value_silu}
rope_channels: ${..A.rope_channels}
exclude_self: ${..A.exclude_self}
gate_scale: ${..A.gate_scale}
