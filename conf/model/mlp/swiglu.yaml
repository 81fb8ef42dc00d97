_target_: pgolf.model.mlp.SwiGLU
expand: ${model.mlp_expand}  # two thirds of it has as many parameters as the squared ReLU
sub_norm: ${model.sub_norm}
