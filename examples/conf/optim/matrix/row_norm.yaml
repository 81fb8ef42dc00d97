# Its lr and weight_decay are those of the role.
_target_: row_norm.RowNorm
_partial_: true
momentum: 0.9
