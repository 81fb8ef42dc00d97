_target_: gelu_mlp.Gelu
expand: 3
