_target_: pgolf.model.mlp.SquaredRelu
expand: ${model.mlp_expand}
slope: ${model.mlp_slope}
sub_norm: ${model.sub_norm}
